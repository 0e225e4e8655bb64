"""`kt-moe inspect`: what a model needs, from its config or its GGUF header alone."""

from argparse import Namespace
from collections import Counter
from dataclasses import replace
from typing import Any

from kt_kernel import _core
from kt_kernel.base._machine import choose_dtype
from kt_kernel.base._report import print_table, say, size
from kt_kernel.checkpoint.gguf._file import GgufFile, is_gguf
from kt_kernel.cli._modules import print_modules
from kt_kernel.export._base import Base
from kt_kernel.models._options import Options
from kt_kernel.models._quiet import errors_only
from kt_kernel.models._small_files import load_config
from kt_kernel.models._survey import meta_model, takeable
from kt_kernel.models.gguf._model import expert_formats, open_gguf
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._layout import Layout
from kt_kernel.train._settings import Settings
from kt_kernel.train._sizing import Sizing
from kt_kernel.train._targets import choose_targets, count_values

# An FP32 value, its gradient and AdamW's two moments.
_BYTES_PER_TRAINED = 16


def _print_methods(sizing: Sizing, dense_adapters: int, free: int) -> None:
    """The ways to train the experts' own weights."""
    every = {name: layout.num_experts for name, layout in sizing.layouts.items()}
    eighth = {name: -(-count // 8) for name, count in every.items()}
    ways = [(method, "all", every, "bf16") for method in ("full", "experts", "experts+lora")]
    ways += [("experts", f"1 in 8, the rest {weights}", eighth, weights) for weights in ("bf16", "int4")]
    rows = []
    for method, which, chosen, weights in ways:
        adapters = dense_adapters if method == "experts+lora" else 0
        usual, lean = (sizing.need(method, chosen, weights, adapters, in_backward) for in_backward in (False, True))
        fits = "yes" if usual.memory <= free else "in backward" if lean.memory <= free else "no"
        rows.append(
            (method, which, f"{usual.trained:,}", *map(size, (usual.memory, lean.memory, usual.checkpoint)), fits)
        )
    print_table(
        ("method", "experts", "trained", "to train", "in backward", "a checkpoint", "fits"), rows, text_columns=2
    )


def _as_in_gguf(path: str, model: Any, layouts: dict[str, Layout]) -> list[Layout]:
    """With the file's own formats. Whatever a load would find wrong in the header is an error here too."""
    open_gguf(path, model, layouts)
    file = GgufFile(path)
    types = Counter(tensor.dtype_code for name, tensor in file.tensors.items() if name.endswith("_exps.weight"))
    say("expert types", ", ".join(f"{count} in {kind}" for kind, count in types.most_common()))
    formats = expert_formats(file, layouts)
    return [replace(layout, stored_format=formats[name]) for name, layout in layouts.items()]


@errors_only()
def run(options: Namespace) -> int:
    model = meta_model(load_config(options.model), trust_remote_code=False)
    total = sum(parameter.numel() for parameter in model.parameters())
    say("model", f"{options.model} ({type(model).__name__}, {total:,} parameters)")
    print_modules(model)

    layers = takeable(model)
    stored = [layout for finding, layout in layers if finding.tied_to is None]
    taken = sum(layout.num_weights for layout in stored)
    dtype, reason = choose_dtype("auto")
    dense = (total - taken) * dtype.itemsize
    base = Base(options.model).model
    values, beside_experts = (
        count_values(base, choose_targets(base, Settings(method=method, rank=options.rank)))
        for method in ("lora", "experts+lora")
    )
    adapters = _BYTES_PER_TRAINED * values
    free = _core.available_memory()
    say("kt-moe takes", f"{taken / total:.1%} of the parameters")
    say("dense layers", f"{size(dense)} in {reason}")
    say("adapters", f"{size(adapters)} for {values:,} values at rank {options.rank}, with gradients and AdamW's state")
    say("free memory", size(free))

    rows, names = [], [*FORMATS]
    if is_gguf(options.model):
        stored = _as_in_gguf(options.model, model, {finding.name: layout for finding, layout in layers})
        names.insert(0, "auto")
    for name in names:
        experts = sum(map(Options(name).packed_bytes, stored))
        to_train = experts + dense + adapters
        rows.append((name, size(experts), size(experts + dense), size(to_train), "yes" if to_train <= free else "no"))
    print_table(("weights", "experts", "to load", "to train", "fits"), rows)
    _print_methods(Sizing(model, dtype), beside_experts, free)
    print("Activations come on top; they grow with the tokens in a batch.")
    return 0
