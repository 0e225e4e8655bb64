"""The memory that a LoRA step takes beyond the loaded model, for each size of vocabulary and length.

The model is one layer as wide as Qwen3-30B-A3B's, with 16 experts and 4 heads, so that the rest hides little of the
head's memory and long steps stay short. Each case runs in a fresh process.
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
from pretrained_full import in_own_process, peak_bytes, resident_bytes
from random_checkpoint import write_checkpoint

import kt_kernel
from kt_kernel.base._printing import print_table

CASES = ["1024:4096", "151936:4096", "1024:8192", "1024:16384", "1024:32768"]


def measure(folder: str, tokens: int) -> int:
    model = kt_kernel.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        if "experts" not in name:
            parameter.max()  # A mapped weight is resident only once it has been read.
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    loaded = resident_bytes()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return peak_bytes() - loaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="VOCABULARY:TOKENS")
    rows = []
    for case in parser.parse_args().cases:
        vocabulary, tokens = map(int, case.split(":"))
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"num_hidden_layers": 1, "num_experts": 16, "num_attention_heads": 4}
            write_checkpoint(Path(folder), **sizes, vocab_size=vocabulary)
            rows.append((vocabulary, tokens, f"{in_own_process(measure, folder, tokens) / 1e9:.2f}"))
    print_table(("vocabulary", "tokens", "GB"), rows)


if __name__ == "__main__":
    main()
