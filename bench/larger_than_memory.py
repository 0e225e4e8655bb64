"""Trains a BF16 model of twice the free memory under the stock Trainer, and then chats, merges and exports.

No program gets an option about memory. This script holds the rest of the machine's memory, so stop other work first.
"""

import argparse
import math
import mmap
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from random_checkpoint import EXPERT_BYTES, SIZES, write_checkpoint
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kt_kernel import _core

_EXPERTS = 32
_TRAINING = """
import peft, torch, transformers, kt_kernel

model = kt_kernel.from_pretrained("base")
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", rank_pattern={"experts.*": 2}))
ids = torch.arange(128)
settings = transformers.TrainingArguments("trainer", max_steps=3, learning_rate=1e-4, logging_steps=1)
trainer = transformers.Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}])
trainer.train()
trainer.save_model("adapter")
"""
_COMMAND = ["-m", "kt_kernel.cli"]
_PROGRAMS = {
    "Trainer": ["-c", _TRAINING],
    "chat": [*_COMMAND, "chat", "adapter", "--raw", "--prompt", "1 2 3", "--max-tokens", "4"],
    "merge": [*_COMMAND, "merge", "adapter"],
    "export": [*_COMMAND, "export", "adapter", "--to", "gguf"],
}


@contextmanager
def only_free(nbytes: float) -> Iterator[None]:
    """The system finds a little more as it is pressed, so this takes several turns."""
    held = []
    while (excess := _core.available_memory() - int(nbytes)) > 2**24:
        held.append(mmap.mmap(-1, excess, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    try:
        yield
    finally:
        for block in held:
            block.close()


def _write_base(folder: Path, nbytes: float) -> None:
    layers = math.ceil(nbytes / (_EXPERTS * EXPERT_BYTES))
    write_checkpoint(folder, num_hidden_layers=layers, num_experts=_EXPERTS, num_experts_per_tok=2)
    numbers = Tokenizer(models.WordLevel({str(number): number for number in range(SIZES["vocab_size"])}, "1"))
    numbers.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=numbers, eos_token="0").save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on a disk with room for five times the free memory")
    parser.add_argument("--free", type=float, default=3, metavar="GB")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        _write_base(base := Path(scratch, "base"), 2e9 * given.free)
        print(f"the model has {sum(file.stat().st_size for file in base.iterdir()) / 1e9:.1f} GB", flush=True)
        with only_free(1e9 * given.free):
            for name, arguments in _PROGRAMS.items():
                start = time.perf_counter()
                # If the system must kill something, it should be that program, and not this one.
                subprocess.run(["choom", "-n", "1000", "--", sys.executable, *arguments], cwd=scratch, check=True)
                print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
