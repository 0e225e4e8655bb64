"""What a model needs, from its config or its GGUF header alone: where each module runs, and the memory to train it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from kt_kernel.models import dense
from kt_kernel.models._recognition import find_experts
from kt_kernel.models.dense._recurrent import Recurrent
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._layout import Layout
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.train._footprint import Sizes
from kt_kernel.train._plan import Demand
from kt_kernel.train._planner import Planner
from kt_kernel.train._settings import Settings


def _describe(layout: Layout) -> str:
    sizes = f"{layout.num_experts} experts of {layout.hidden_size} x {layout.intermediate_size}"
    return f"kt-moe: {sizes}, {layout.activation.kind}" + ", biases" * layout.has_bias


def _dense_homes(model: Any) -> dict[str, str]:
    """Converts the model. The head's part is its model's, and a recurrent layer does its convolution and norm too."""
    parts = dense.use_kernels(model, Threads(1))
    names = {module: name for name, module in model.named_modules()}
    for name, part in list(parts.items()):
        if part == "head and loss":
            del parts[name]
            parts[names[model.get_submodule(name).get_output_embeddings()]] = part
        elif isinstance(layer := model.get_submodule(name), Recurrent):
            parts |= {names[inner]: part for inner in layer.inner_modules()}
    return {name: f"kt-moe: {part}" for name, part in parts.items()}


def module_rows(model: PreTrainedModel) -> list[tuple[str, str, int, int]]:
    """Of a model on `meta`: a row for each module with weights of its own, and for each attention layer.

    Those that differ only in a layer's number share one. It has their name, where they run, their count and their
    parameters.
    """
    experts = {f.name: _describe(f.layout) if f.layout else f"PyTorch: {f.reason}" for f in find_experts(model)}
    homes = _dense_homes(model) | experts
    own: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        own[next((e for e in experts if name.startswith(f"{e}.")), name.rpartition(".")[0])] += parameter.numel()
    rows: dict[tuple[str, str], list[int]] = {}
    for name, module in model.named_modules():
        if name in own or name in homes or type(module).__name__.endswith("Attention"):
            rows.setdefault((re.sub(r"\.\d+\b", ".*", name), homes.get(name, "PyTorch")), []).append(own[name])
    return [(*row, len(counts), sum(counts)) for row, counts in rows.items()]


def expert_types(sizes: Sizes) -> Counter[str]:
    """The number of a GGUF file's expert tensors in each of its types. Other checkpoints have none."""
    tensors = file.tensors if (file := sizes.base.checkpoint.gguf) else {}
    return Counter(tensor.dtype_code for name, tensor in tensors.items() if name.endswith("_exps.weight"))


def format_names(sizes: Sizes) -> list[str]:
    """The values of --weights that differ for this model."""
    return ["auto"] * bool(sizes.quantisation or sizes.base.checkpoint.gguf) + [*FORMATS]


def methods(planner: Planner, settings: Settings) -> Iterator[tuple[str, str, Demand, Demand]]:
    """For each way to train the experts' own weights: which experts, and the demand without and with the update in
    backward.
    """
    every = {name: layout.num_experts for name, layout in planner.sizes.layouts.items()}
    eighth = {name: -(-count // 8) for name, count in every.items()}
    ways = [(method, "all", every, "bf16") for method in ("full", "experts", "experts+lora")]
    ways += [("experts", f"1 in 8, the rest {weights}", eighth, weights) for weights in ("bf16", "int4")]
    for method, which, chosen, weights in ways:
        variants = (replace(settings, method=method, weights=weights, update_in_backward=on) for on in (False, True))
        usual, lean = (planner.demand(variant, chosen) for variant in variants)
        yield method, which, usual, lean
