"""What an option costs: a training step of one layer in each variant, as a ratio to the baseline.

The variants take turns, so that noise hits all alike. The baseline has packed BF16 experts, six BF16 adapters,
one pool and every core.

With --int8, it prints how many times as fast 8-bit products are as the default ones, for each format that is named:

    python bench/ratios.py --tokens 2048 --int8 Q4_K,Q6_K,int8
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from gguf_blocks import random_experts

from kt_kernel import _core
from kt_kernel.benchmark._engines import Batch, Layer, pack
from kt_kernel.benchmark._shapes import parse_shape
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._moe import moe
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._step import Rule
from kt_kernel.ops._store import Placement

Step = Callable[[], tuple[float, float]]


def make_step(experts: PackedExperts, batch: Batch, tensors: list[torch.Tensor], rule: Rule = "exact") -> Step:
    """Six tensors are separate adapters, and four are PEFT's. It returns the seconds of a step and its backward."""
    leaves = [tensor.detach().requires_grad_() for tensor in (batch.x, batch.weights, *tensors)]
    loras = [Lora(a, b, 2.0) for a, b in zip(leaves[2::2], leaves[3::2], strict=True)]
    adapters = Adapters(*loras) if len(loras) == 3 else Adapters(gate_up=loras[0], down=loras[1])

    def step() -> tuple[float, float]:
        start = time.perf_counter()
        output = moe(experts, leaves[0], batch.ids, leaves[1], adapters, rule=rule)
        middle = time.perf_counter()
        torch.autograd.grad(output, leaves, batch.grad_output)
        end = time.perf_counter()
        return end - start, end - middle

    return step


def borrow(layer: Layer) -> PackedExperts:
    """Experts that stay in ordinary row-major tensors."""
    shape = layer.shape
    experts = PackedExperts(shape.experts, shape.hidden, shape.intermediate, placement=Placement(pools=1), plain=True)
    for projection in experts.projections:
        experts.borrow(projection, torch.stack([layer.matrix(expert, projection) for expert in range(shape.experts)]))
    return experts


def take_turns(steps: dict[str, Step], rounds: int) -> list[dict[str, tuple[float, float]]]:
    return [{name: step() for name, step in steps.items()} for _ in range(rounds + 1)][1:]


def compare_products(layer: Layer, batch: Batch, kinds: list[str], rounds: int) -> None:
    print(f"{'format':<10}{_core.products() + ' ms':>10}{'int8 ms':>10}{'times as fast':>15}{'backward':>10}")
    for kind in kinds:
        make = (
            partial(pack, layer, Placement(), kind) if kind in FORMATS else partial(random_experts, kind, layer.shape)
        )
        times = take_turns({name: make_step(make(name), batch, layer.adapters) for name in ("auto", "int8")}, rounds)
        exact, rounded = (statistics.median(1e3 * t[name][0] for t in times) for name in ("auto", "int8"))
        step, backward = (statistics.median(t["auto"][i] / t["int8"][i] for t in times) for i in range(2))
        print(f"{kind:<10}{exact:>10.1f}{rounded:>10.1f}{step:>15.2f}{backward:>10.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", nargs="?", default="qwen3-30b", help="as for kt-moe bench")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--int8", metavar="FORMATS", help="GGUF types or values of --weights, with commas between")
    arguments = parser.parse_args()

    layer = Layer(parse_shape(arguments.shape), arguments.rank)
    batch = Batch.draw(layer.shape, arguments.tokens, torch.bfloat16)
    if arguments.int8:
        compare_products(layer, batch, arguments.int8.split(","), arguments.rounds)
        return
    a, b, down_a, down_b = layer.adapters
    gate_b, up_b = (half.contiguous() for half in b.chunk(2, dim=1))
    separate = [a, gate_b, a.clone(), up_b, down_a, down_b]
    peft_b, peft_down_b = (t.float().permute(1, 2, 0).contiguous().permute(2, 0, 1) for t in (b, down_b))
    baseline = pack(layer, Placement(pools=1))
    steps = {
        "baseline": make_step(baseline, batch, separate),
        "two pools": make_step(pack(layer, Placement(pools=2)), batch, separate),
        "FP32 adapters in PEFT's layout": make_step(baseline, batch, [a.float(), peft_b, down_a.float(), peft_down_b]),
        "SkipLoRA": make_step(baseline, batch, separate, "skip"),
        "one thread": make_step(pack(layer, Placement(threads=1, pools=1)), batch, separate),
    }
    for weights in ("fp8", "int8", "int4", "mxfp4"):
        steps[f"{weights} experts"] = make_step(pack(layer, Placement(pools=1), weights), batch, separate)
    steps["plain BF16 experts"] = make_step(borrow(layer), batch, separate)

    times = take_turns(steps, arguments.rounds)
    print(f"{'variant':<32}{'ms':>9}{'step':>8}{'backward':>10}")
    for name in steps:
        step, backward = (statistics.median(t[name][i] / t["baseline"][i] for t in times) for i in range(2))
        print(f"{name:<32}{statistics.median(1e3 * t[name][0] for t in times):>9.1f}{step:>8.3f}{backward:>10.3f}")
    one, every = _core.measure_ceilings(1, 1), _core.measure_ceilings(0, 1)
    print("all threads over one, ceilings: " + ", ".join(f"{key} {every[key] / one[key]:.2f}" for key in one))


if __name__ == "__main__":
    main()
