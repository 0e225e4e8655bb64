"""The table of `kt-moe inspect` that says where each module runs."""

import re
from collections import Counter
from typing import Any

from kt_kernel.base._report import print_table
from kt_kernel.models import dense
from kt_kernel.models._survey import survey
from kt_kernel.ops._layout import Layout
from kt_kernel.ops.dense._threads import Threads


def _describe(layout: Layout) -> str:
    sizes = f"{layout.num_experts} experts of {layout.hidden_size} x {layout.intermediate_size}"
    return f"kt-moe: {sizes}, {layout.activation.kind}" + ", biases" * layout.has_bias


def _dense_homes(model: Any) -> dict[str, str]:
    """Takes the model over. The head's part is its model's, and the delta rule does its convolution and norm too."""
    parts = dense.take_over(model, Threads(1))
    names = {module: name for name, module in model.named_modules()}
    for name, part in list(parts.items()):
        if part == "head and loss":
            del parts[name]
            parts[names[model.get_submodule(name).get_output_embeddings()]] = part
        elif part == "delta rule":
            parts |= {f"{name}.conv1d": part, f"{name}.norm": part}
    return {name: f"kt-moe: {part}" for name, part in parts.items()}


def print_modules(model: Any) -> None:
    """Of a model on `meta`: a row for each module with weights of its own, and for each attention layer.

    Those that differ only in a layer's number share one.
    """
    experts = {f.name: _describe(f.layout) if f.layout else f"PyTorch: {f.reason}" for f in survey(model)}
    homes = _dense_homes(model) | experts
    own: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        own[next((e for e in experts if name.startswith(f"{e}.")), name.rpartition(".")[0])] += parameter.numel()
    rows: dict[tuple[str, str], list[int]] = {}
    for name, module in model.named_modules():
        if name in own or name in homes or type(module).__name__.endswith("Attention"):
            rows.setdefault((re.sub(r"\.\d+\b", ".*", name), homes.get(name, "PyTorch")), []).append(own[name])
    cells = [(*row, len(counts), f"{sum(counts):,}") for row, counts in rows.items()]
    print_table(("module", "runs in", "count", "parameters"), cells, text_columns=2)
