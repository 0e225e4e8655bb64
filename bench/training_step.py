"""A whole LoRA training step (forward, loss, backward, AdamW): kt-moe against stock transformers + PEFT.

The model has Qwen3-30B-A3B's layer sizes, and its vocabulary is cut as much as its depth, so that the head keeps its
share of the work. Our side is the README's two lines, with no options. Both sides load the same checkpoint, start from
the same adapters, and run in a fresh process each. Prints JSON; the losses show that they do the same work.
With the default sizes the stock side needs about 13 GB in FP32, and half of that in BF16.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from pretrained import draw_adapters
from random_checkpoint import SIZES, write_checkpoint

import kt_kernel
from kt_kernel.base._machine import choose_dtype, count_threads_and_pools

PUBLISHED_LAYERS, PUBLISHED_VOCABULARY = 48, 151_936


def load(side: str, folder: str, arguments: argparse.Namespace) -> Any:
    if side == "stock":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=arguments.dtype)
    else:
        model = kt_kernel.from_pretrained(folder, threads=arguments.threads)
    # To stock PEFT, "all-linear" would mean the routers too.
    targets = (
        [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")] if side == "stock" else "all-linear"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=arguments.rank, target_modules=targets))
    draw_adapters(model, 0)
    return model.train()


def measure(side: str, folder: str, arguments: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(arguments.threads or count_threads_and_pools()[0])
    model = load(side, folder, arguments)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-4, fused=True)  # Trainer's default
    source = torch.Generator().manual_seed(1)
    tokens = torch.randint(model.config.vocab_size, (1, arguments.tokens), generator=source)
    seconds, losses = [], []
    for _ in range(1 + arguments.steps):
        start = time.perf_counter()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(round(loss.item(), 4))
    step = statistics.median(seconds[1:])
    return {
        "seconds_per_step": round(step, 4),
        "tokens_per_second": round(arguments.tokens / step, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
        "trainable_parameters": sum(parameter.numel() for parameter in trainable),
        "losses": losses,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=SIZES["num_experts"])
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--threads", type=int, help="default: one for each core")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default=str(choose_dtype("auto", has_dense_kernels=False)[0]).removeprefix("torch."),
        help="stock's (default: bfloat16 if the CPU multiplies it natively, as that is its best)",
    )
    arguments = parser.parse_args()

    result = vars(arguments) | {"isa": kt_kernel.isa()}
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": arguments.layers, "num_experts": arguments.experts}
        vocabulary = PUBLISHED_VOCABULARY * arguments.layers // PUBLISHED_LAYERS
        write_checkpoint(Path(folder), **sizes, vocab_size=vocabulary)
        for side in ("kt_moe", "stock"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result[side] = process.submit(measure, side, folder, arguments).result()
    result["speedup"] = round(result["stock"]["seconds_per_step"] / result["kt_moe"]["seconds_per_step"], 2)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
