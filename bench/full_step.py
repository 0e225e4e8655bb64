"""A step that trains every weight (forward, loss, backward, AdamW), against this machine's limit and stock's time.

The model has Qwen3-30B-A3B's layer sizes, in BF16. The limit is three products for each weight that a token meets, and
for causal attention, at the floating-point peak, plus the optimizer's traffic at the speed of a read. Each side runs
in a fresh process. Stock runs in its faster dtype. With the default sizes it needs about 13 GB in BF16, with BF16
moments, and twice that on a CPU without BF16 instructions.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from pretrained_full import in_own_process, peak_bytes, resident_bytes
from random_checkpoint import SIZES, write_checkpoint

import kt_kernel
from kt_kernel import _core
from kt_kernel.base._machine import choose_dtype, count_threads_and_pools, cpu_name
from kt_kernel.base._printing import print_table, say

SIDES = ("lean", "in-backward", "stock")
# Weights and moments are read and written, and gradients read, unless they never leave the cache. In weights.
TRAFFIC = {"lean": 5, "in-backward": 4, "stock": 7}


def count_flops(model: Any, tokens: int) -> int:
    config = model.config
    experts = sum(one.numel() for one in model.parameters() if one.dim() == 3)
    dense = sum(one.numel() for name, one in model.named_parameters() if one.dim() == 2 and "embed" not in name)
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * tokens
    return 6 * tokens * (experts * config.num_experts_per_tok // config.num_experts + dense + attention)


def measure(side: str, folder: str, options: argparse.Namespace) -> tuple[str, ...]:
    torch.set_num_threads(options.threads)
    ceilings = [_core.measure_ceilings(options.threads)]
    libraries = resident_bytes()
    if side == "stock":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=choose_dtype("auto", False)[0])
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    else:
        model = kt_kernel.from_pretrained(folder, threads=options.threads).requires_grad_()
        optimizer = kt_kernel.AdamW(model.parameters(), 1e-5, in_backward=side != "lean", threads=options.threads)
    tokens = torch.randint(SIZES["vocab_size"], (1, options.tokens), generator=torch.Generator().manual_seed(1))
    steps = []
    for _ in range(1 + options.steps):
        start = time.perf_counter()
        with kt_kernel.profile() as profile:
            loss = model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        steps.append(time.perf_counter() - start)
    if options.profile:
        print(profile)
    count, peak = model.num_parameters(), peak_bytes() - libraries
    ceilings.append(_core.measure_ceilings(options.threads))
    flops, speed = (max(ceiling[key] for ceiling in ceilings) for key in ("flops", "bytes"))
    seconds = statistics.median(steps[1:])
    limit = count_flops(model, options.tokens) / flops + TRAFFIC[side] * model.dtype.itemsize * count / speed
    figures = seconds, limit, limit / seconds, peak / count
    return (
        side,
        *(f"{figure:.2f}" for figure in figures),
        f"{loss.item():.4f}",
        f"{flops / 1e9:.0f}",
        f"{speed / 1e9:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--threads", type=int, default=count_threads_and_pools()[0])
    parser.add_argument("--profile", action="store_true", help="print the core's stages")
    parser.add_argument("--checkpoint", type=Path, help="a folder in which to keep the random model between runs")
    options = parser.parse_args()

    say("machine", f"{cpu_name()}, {kt_kernel.isa()} tier, threads: {options.threads}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.checkpoint or Path(scratch)
        if not (folder / "model.safetensors.index.json").exists():
            write_checkpoint(folder, num_hidden_layers=options.layers)
        rows = [in_own_process(measure, side, str(folder), options) for side in options.sides]
    print_table(
        ("side", "seconds", "limit", "of the limit", "peak bytes a parameter", "last loss", "GFLOP/s", "GB/s"), rows
    )


if __name__ == "__main__":
    main()
