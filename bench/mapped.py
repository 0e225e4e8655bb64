"""A training step of one layer whose experts are mapped from a packed file, beside the same layer in private memory.

The two take turns, so that noise hits both alike. Prints one line of JSON for each token count: `speed` is the mapped
layer's over the private one's. The file is read back from disk first, as at a second start.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch

import kt_kernel
from kt_kernel.benchmark._shapes import Shape, parse_shape
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._moe import moe
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import Placement
from kt_kernel.weights._packed_cache import map_or_pack


def fill(packed: PackedExperts) -> PackedExperts:
    torch.manual_seed(0)
    for projection in packed.projections:
        shape = packed.shape_of(projection)
        weight = torch.randn(shape).mul_(shape[1] ** -0.5).bfloat16()
        for expert in range(packed.num_experts):
            packed.store(expert, projection, weight)
    return packed


def huge_bytes(*fields: str) -> int:
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * sum(int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", rollup) if name in fields)


def step_seconds(
    layers: dict[str, PackedExperts], shape: Shape, tokens: int, rank: int, rounds: int
) -> dict[str, float]:
    def lora(inputs: int, outputs: int) -> Lora:
        sizes = (shape.experts, rank, inputs), (shape.experts, outputs, rank)
        return Lora(*(torch.randn(size).mul_(0.02).bfloat16().requires_grad_() for size in sizes), 2.0)

    inward = shape.hidden, shape.intermediate
    loras = lora(*inward), lora(*inward), lora(*reversed(inward))
    x, grad = torch.randn(2, tokens, shape.hidden).bfloat16()
    leaves = [x.requires_grad_(), *(factor for one in loras for factor in (one.a, one.b))]
    weights, ids = torch.rand(tokens, shape.experts).topk(shape.top_k)
    seconds: dict[str, list[float]] = {name: [] for name in layers}
    for _ in range(1 + rounds):
        for name, packed in layers.items():
            start = time.perf_counter()
            torch.autograd.grad(moe(packed, x, ids, weights, Adapters(*loras)), leaves, grad)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the file system to try (default: here)")
    parser.add_argument("--shape", type=parse_shape, default="qwen3-30b", help="as for kt-moe bench")
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 512, 2048])
    parser.add_argument("--weights", choices=FORMATS, default="bf16")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--threads", type=int, default=0, help="default: one for each core")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    shape = arguments.shape

    def allocate() -> PackedExperts:
        options = {"placement": Placement(arguments.threads), "weight_format": FORMATS[arguments.weights]}
        return PackedExperts(shape.experts, shape.hidden, shape.intermediate, **options)

    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        map_or_pack(Path(name), "bench", None, allocate, fill, "bench")
        with next(Path(name).glob("*.packed")).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        layers = {"mapped": map_or_pack(Path(name), "bench", None, allocate, fill, "bench")}
        before = huge_bytes("AnonHugePages")
        layers["private"] = fill(allocate())
        huge = {
            "private": huge_bytes("AnonHugePages") - before,
            "mapped": huge_bytes("FilePmdMapped", "ShmemPmdMapped"),
        }
        for tokens in arguments.tokens:
            seconds = step_seconds(layers, shape, tokens, arguments.rank, arguments.rounds)
            row = {"isa": kt_kernel.isa(), "shape": shape.name, "weights": arguments.weights, "tokens": tokens}
            row |= {f"{kind}_ms": round(1e3 * value, 1) for kind, value in seconds.items()}
            row |= {f"{kind}_on_huge_pages": round(size / layers[kind].nbytes, 2) for kind, size in huge.items()}
            print(json.dumps(row | {"speed": round(seconds["private"] / seconds["mapped"], 3)}), flush=True)


if __name__ == "__main__":
    main()
