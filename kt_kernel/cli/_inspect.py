"""`kt-moe inspect`: what a model needs, from its config or its GGUF header alone."""

import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import torch

from kt_kernel.base._printing import print_table, say, size
from kt_kernel.checkpoint._hub_headers import without_weights
from kt_kernel.checkpoint._hub_names import gguf_by_name
from kt_kernel.models._quiet import errors_only
from kt_kernel.models._recognition import meta_model
from kt_kernel.models._small_files import load_config
from kt_kernel.train._activations import Shape
from kt_kernel.train._footprint import Sizes
from kt_kernel.train._inspection import expert_types, format_names, methods, module_rows
from kt_kernel.train._left_to_pytorch import left_to_pytorch
from kt_kernel.train._model import dense_dtype
from kt_kernel.train._planner import Planner, Supply, memory_supply
from kt_kernel.train._settings import Settings

_BYTES_PER_TRAINED = 16  # an FP32 value, its gradient and AdamW's two moments


def _print_plans(planner: Planner, settings: Settings, supply: Supply) -> None:
    rows = []
    for name in format_names(planner.sizes):
        demand, cells = planner.demand(replace(settings, weights=name), {}), ["-"] * 4
        if demand.least() <= supply.usable:
            merged = demand.most_merged(supply.usable, planner.wanted_merge(settings), settings.accumulation)
            plan = planner.fastest(demand, supply.usable, merged)
            streamed = size(plan.streamed) if plan.streamed else "none"
            checkpointed = f"{plan.checkpointed} of {planner.layers}"
            cells = [size(plan.peak), streamed, checkpointed, planner.speed_of(demand, plan)]
        rows.append((name, size(sum(demand.footprint.frozen)), size(supply.needed_for(demand.least())), *cells))
    print_table(("weights", "frozen", "least memory", "peak", "streamed", "checkpointed", "tokens/s"), rows)


def _print_methods(planner: Planner, settings: Settings, supply: Supply) -> None:
    rows = []
    for method, which, usual, lean in methods(planner, settings):
        fits = "yes" if usual.least() <= supply.usable else "in backward" if lean.least() <= supply.usable else "no"
        sizes = map(
            size, (supply.needed_for(usual.least()), supply.needed_for(lean.least()), usual.footprint.checkpoint)
        )
        rows.append((method, which, f"{usual.footprint.trained:,}", *sizes, fits))
    header = ("method", "experts", "trained", "least memory", "in backward", "a checkpoint", "fits")
    print_table(header, rows, text_columns=2)


@errors_only()
def run(options: Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        on_hub = gguf_by_name(options.model)
        _report(options, without_weights(*on_hub, None, Path(folder)) if on_hub else None)
    return 0


def _report(options: Namespace, header: Path | None) -> None:
    """`header` stands for a GGUF file that has not been downloaded."""
    source = str(header or options.model)
    model = meta_model(load_config(source), trust_remote_code=False)
    total = model.num_parameters()
    say("model", f"{options.model} ({type(model).__name__}, {total:,} parameters)")
    modules = [(*row, f"{parameters:,}") for *row, parameters in module_rows(model)]
    print_table(("module", "runs in", "count", "parameters"), modules, text_columns=2)

    settings, sizes = Settings(**vars(options)), Sizes(source)
    sizes.is_header_only = header is not None
    shape, (dtype, reason) = Shape(settings.batch_size, settings.max_length, may_be_padded=True), dense_dtype(settings)
    say("kt-moe takes", f"{1 - sizes.dense_parameters / total:.1%} of the parameters")
    say("dense layers", f"{size(sizes.dense_bytes(settings, dtype))} in {reason}")
    if dtype == torch.bfloat16:
        say("in PyTorch", ", ".join(left_to_pytorch(sizes, settings)) or "no layer, only small steps between them")
    values, _ = sizes.adapter_values(settings)
    counted = f"{values:,} values at rank {settings.rank}"
    say("adapters", f"{size(_BYTES_PER_TRAINED * values)} for {counted}, with gradients and AdamW's state")
    if types := expert_types(sizes):
        say("expert types", ", ".join(f"{count} in {kind}" for kind, count in types.most_common()))

    planner = Planner(sizes, settings, shape, shape.tokens)
    supply = memory_supply(settings.memory, is_real=False)
    say("memory", f"{size(supply.total)}, {'as asked' if settings.memory else 'which is what is free'}")
    say("a step", f"{settings.accumulation} x {shape.rows} rows of {shape.length:,} tokens")
    _print_plans(planner, settings, supply)
    _print_methods(planner, settings, supply)
