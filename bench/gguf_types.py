"""The time on each GGUF type over that on BF16: of a training step, and of its experts alone. The types take turns.

The model is the one-layer stand-in of `kt-moe bench`, with LoRA on every linear layer and on the experts.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch
from gguf_blocks import random_experts

import kt_kernel
from kt_kernel.benchmark._shapes import parse_shape
from kt_kernel.benchmark._stopwatch import Stopwatch
from kt_kernel.benchmark._whole_step import stand_in
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.ops._packed import PackedExperts


def _step(model: Any, optimizer: Any, watch: Stopwatch, tokens: torch.Tensor) -> tuple[float, float]:
    """The seconds of all of it, and of the experts."""
    watch.reset()
    with watch.timing("head and loss"):
        watch.claim(loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss)
    loss.backward()
    with watch.timing("optimizer"):
        optimizer.step()
        optimizer.zero_grad()
    return sum(watch.seconds.values()), watch.seconds["experts"]


def _compare(
    step: Callable[[], tuple[float, float]], used: PackedExperts, layers: dict[str, PackedExperts], repeats: int
) -> str:
    """Medians of the ratios within a round."""
    seconds: dict[str, list[tuple[float, float]]] = {kind: [] for kind in layers}
    for _ in range(1 + repeats):
        for kind, packed in layers.items():
            used.share_weights_of(packed)
            seconds[kind].append(step())
    base = torch.tensor(seconds.pop("BF16")[1:])
    columns = ["BF16 {:.0f} ms (experts {:.0f})".format(*1e3 * base.median(0).values)]
    for kind, own in seconds.items():
        columns.append("{} {:.2f} ({:.2f})".format(kind, *(torch.tensor(own[1:]) / base).median(0).values))
    return "  ".join(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", default="Q4_K,Q6_K")
    parser.add_argument("--shape", type=parse_shape, default="qwen3-30b")
    parser.add_argument("--tokens", default="128,512,2048")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    model = kt_kernel.offload_experts(stand_in(options.shape, torch.bfloat16))
    (used,) = (experts.packed for experts in offloaded_modules(model).values())
    layers = {"BF16": copy.copy(used)} | {
        kind: random_experts(kind, options.shape) for kind in options.types.split(",")
    }
    model = kt_kernel.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    watch = Stopwatch(model.get_base_model().get_decoder())
    print(kt_kernel.isa())
    for count in map(int, options.tokens.split(",")):
        step = partial(_step, model, optimizer, watch, torch.randint(model.config.vocab_size, (1, count)))
        print(f"{count:5} tokens  {_compare(step, used, layers, options.repeats)}", flush=True)


if __name__ == "__main__":
    main()
