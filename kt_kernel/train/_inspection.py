"""What a model needs, from its config or its GGUF header alone: where each module runs, and the memory to train it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from kt_kernel.base._machine import choose_dtype
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.export._base import Base
from kt_kernel.models import dense
from kt_kernel.models._names import ModelNames
from kt_kernel.models._options import Options
from kt_kernel.models._recognition import find_experts
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._layout import Layout
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.train._lora import count_values
from kt_kernel.train._settings import Settings
from kt_kernel.train._trained_experts import Need, Sizing

_BYTES_PER_TRAINED = 16  # an FP32 value, its gradient and AdamW's two moments


def _describe(layout: Layout) -> str:
    sizes = f"{layout.num_experts} experts of {layout.hidden_size} x {layout.intermediate_size}"
    return f"kt-moe: {sizes}, {layout.activation.kind}" + ", biases" * layout.has_bias


def _dense_homes(model: Any) -> dict[str, str]:
    """Converts the model. The head's part is its model's, and the delta rule does its convolution and norm too."""
    parts = dense.use_kernels(model, Threads(1))
    names = {module: name for name, module in model.named_modules()}
    for name, part in list(parts.items()):
        if part == "head and loss":
            del parts[name]
            parts[names[model.get_submodule(name).get_output_embeddings()]] = part
        elif part == "delta rule":
            parts |= {f"{name}.conv1d": part, f"{name}.norm": part}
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


class Estimate:
    """The bytes that a model takes, to load it and to train it at a rank. Activations come on top."""

    def __init__(self, name: str, skeleton: PreTrainedModel, rank: int) -> None:
        self._checkpoint, self._skeleton = open_checkpoint(name), skeleton
        dtype, self.dtype_reason = choose_dtype("auto")
        self.sizing = Sizing(skeleton, dtype)
        self.dense = self.sizing.dense_parameters * dtype.itemsize
        base = Base(name).model
        self.adapter_values, self._values_beside_experts = (
            count_values(base, Settings(method=method, rank=rank)) for method in ("lora", "experts+lora")
        )
        self.adapters = _BYTES_PER_TRAINED * self.adapter_values

    def experts(self) -> dict[str, int]:
        """By weight format. Whatever a load would find wrong in a GGUF header is an error here too."""
        layouts, names = self.sizing.layouts, [*FORMATS]
        if self._checkpoint.gguf:
            model = ModelNames(self._skeleton)
            layers, _ = self._checkpoint.stored(model, layouts).experts(model, layouts)
            layouts = {name: replace(layouts[name], stored_format=layers[name].weight_format(True)) for name in layouts}
            names.insert(0, "auto")
        return {name: sum(map(Options(name).packed_bytes, layouts.values())) for name in names}

    def expert_types(self) -> Counter[str]:
        """The number of a GGUF file's expert tensors in each of its types. Other checkpoints have none."""
        tensors = self._checkpoint.gguf.tensors if self._checkpoint.gguf else {}
        return Counter(tensor.dtype_code for name, tensor in tensors.items() if name.endswith("_exps.weight"))

    def methods(self) -> Iterator[tuple[str, str, Need, Need]]:
        """For each way to train the experts' own weights: which experts, and the need without and with the update in
        backward.
        """
        every = {name: layout.num_experts for name, layout in self.sizing.layouts.items()}
        eighth = {name: -(-count // 8) for name, count in every.items()}
        ways = [(method, "all", every, "bf16") for method in ("full", "experts", "experts+lora")]
        ways += [("experts", f"1 in 8, the rest {weights}", eighth, weights) for weights in ("bf16", "int4")]
        for method, which, chosen, weights in ways:
            adapters = self._values_beside_experts if method == "experts+lora" else 0
            usual, lean = (self.sizing.need(method, chosen, weights, adapters, early) for early in (False, True))
            yield method, which, usual, lean
