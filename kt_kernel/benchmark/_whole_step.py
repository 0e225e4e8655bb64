"""The second half of `kt-moe bench`: a whole training step, and where its time goes."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig

import kt_kernel
from kt_kernel.base._machine import choose_dtype
from kt_kernel.base._printing import say
from kt_kernel.benchmark._layer import Sweep
from kt_kernel.benchmark._shapes import Shape
from kt_kernel.benchmark._stand_ins import stand_in
from kt_kernel.benchmark._stopwatch import Stopwatch

_WARM_UP_STEPS = 2  # The optimizer allocates in the first, and buffers settle in the second.


@dataclass
class StepResult:
    model: str
    layers: int
    vocabulary: int
    tokens: int
    threads: int
    pools: int
    seconds: float
    shares: dict[str, float]


def _adapted(model: Any, rank: int) -> Any:
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = kt_kernel.get_peft_model(model, config).train()
    # The first layer then passes a gradient on, as the many that it stands for do.
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    return model


def _measure(name: str, model: Any, sweep: Sweep, threads: int, pools: int) -> Iterator[StepResult]:
    config, backbone = model.config.get_text_config(), model.get_decoder()
    model = _adapted(model, sweep.rank)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    watch, source = Stopwatch(backbone), torch.Generator().manual_seed(0)

    def step(tokens: int) -> dict[str, float]:
        ids = torch.randint(config.vocab_size, (1, tokens), generator=source)
        watch.reset()
        with watch.timing("head and loss"):  # which is all that a model does outside its backbone
            watch.claim(loss := model(input_ids=ids, labels=ids, use_cache=False).loss)
        loss.backward()
        with watch.timing("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
        return watch.seconds

    for tokens in sweep.tokens:
        rounds = [step(tokens) for _ in range(_WARM_UP_STEPS + sweep.rounds)][_WARM_UP_STEPS:]
        median = sorted(rounds, key=lambda parts: sum(parts.values()))[len(rounds) // 2]
        seconds = sum(median.values())
        shares = {part: spent / seconds for part, spent in median.items()}
        yield StepResult(name, config.num_hidden_layers, config.vocab_size, tokens, threads, pools, seconds, shares)


def measure_steps(sweep: Sweep, name: str | None, shapes: list[Shape]) -> Iterator[StepResult]:
    """Of the model `name`, or else of a stand-in for each shape, on the most threads and pools."""
    threads, pools = max(sweep.threads), max(sweep.pools)
    torch.set_num_threads(threads)
    dtype, placement = choose_dtype(sweep.dtype)[0], (sweep.weights, threads, pools)
    gc.collect()
    if name:
        model = kt_kernel.from_pretrained(name, *placement, products=sweep.products, dtype=dtype)
        yield from _measure(name, model, sweep, threads, pools)
        return
    for shape in shapes:
        try:
            model = kt_kernel.offload_experts(stand_in(shape, dtype), *placement, products=sweep.products)
        except (MemoryError, ValueError) as error:  # The layer's figures stand without it.
            say("whole step", f"not timed for {shape.name}: {error}")
            continue
        yield from _measure(shape.name, model, sweep, threads, pools)
        del model
        gc.collect()
