"""The time of a layer's forward and backward on each GGUF type, over that on BF16. The types take turns."""

import argparse
import statistics
import time

import torch
from gguf_blocks import random_rows

from kt_kernel import _core
from kt_kernel.formats.gguf._file import PACKED_FORMATS
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._moe import moe
from kt_kernel.ops._packed import PackedExperts, Placement

_TOP_K, _RANK = 8, 16


def _pack(kind: str, experts: int, hidden: int, inner: int, threads: int) -> PackedExperts:
    packed = PackedExperts(experts, hidden, inner, placement=Placement(threads), weight_format=PACKED_FORMATS.get(kind))
    for projection in packed.projections:
        outputs, inputs = packed.shape_of(projection)
        if kind == "BF16":
            matrix, store = (torch.randn(outputs, inputs) * inputs**-0.5).bfloat16(), packed.store
        else:
            matrix, store = random_rows(kind, outputs, inputs, inputs**-0.5), packed.store_gguf
        for expert in range(experts):
            store(expert, projection, matrix)
    return packed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", default="Q4_K,Q6_K")
    parser.add_argument("--shape", default="128,2048,768", help="experts, hidden and intermediate size")
    parser.add_argument("--rows", default="8,32,128", help="for each expert, on average")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    experts, hidden, inner = map(int, options.shape.split(","))
    layers = {
        kind: _pack(kind, experts, hidden, inner, options.threads) for kind in ["BF16", *options.types.split(",")]
    }
    sizes = (_RANK, hidden), (2 * inner, _RANK), (_RANK, inner), (hidden, _RANK)
    factors = [(0.02 * torch.randn(experts, *size)).requires_grad_() for size in sizes]
    adapters = Adapters(gate_up=Lora(*factors[:2], 2.0), down=Lora(*factors[2:], 2.0))
    print(_core.isa())
    for rows in map(int, options.rows.split(",")):
        x = torch.randn(rows * experts // _TOP_K, hidden).bfloat16().requires_grad_()
        weights, ids = torch.randn(len(x), experts).softmax(-1).topk(_TOP_K)
        seconds: dict[str, list[float]] = {kind: [] for kind in layers}
        for _ in range(1 + options.repeats):
            for kind, packed in layers.items():
                start = time.perf_counter()
                torch.autograd.grad(moe(packed, x, ids, weights, adapters), [x, *factors], x)
                seconds[kind].append(time.perf_counter() - start)
        base = seconds.pop("BF16")[1:]
        ratios = {kind: [a / b for a, b in zip(own[1:], base, strict=True)] for kind, own in seconds.items()}
        found = "  ".join(f"{kind} {statistics.median(own):.2f}" for kind, own in ratios.items())
        print(f"{rows:4} rows  BF16 {1e3 * statistics.median(base):.0f} ms  {found}")


if __name__ == "__main__":
    main()
