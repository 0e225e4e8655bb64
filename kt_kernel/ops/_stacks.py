"""A layer's packed experts, read and written as the stacked parameters of a transformers experts module."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from kt_kernel.ops._adapters import Lora
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import PackedExperts


def store_stack(packed: PackedExperts, layout: Layout, own: range, name: str, of: Callable[[int], Tensor]) -> None:
    """Packs the stack `name`, of which `of(expert)` gives one expert's part."""
    for slot, expert in enumerate(own):
        values = of(expert).detach().cpu()
        for projection, rows in layout.parts(name.removesuffix("_bias")).items():
            if name.endswith("_bias"):
                packed.store_bias(slot, projection, values[rows])
            else:
                packed.store(slot, projection, (values.T if layout.transposed else values)[rows])


@dataclass(eq=False)
class Stacks:
    """Packed memory is never written twice: a write makes a new BF16 layer. So a snapshot costs nothing.

    A merged adapter stays beside the packed weights, which an unmerge then finds as they were, until `settle`.
    """

    layout: Layout
    packed: PackedExperts
    own: range  # the experts in `packed`; the others are on other ranks
    merged: dict[str, tuple[Lora, ...]] = field(default_factory=dict)

    def snapshot(self) -> "Stacks":
        return replace(self, packed=copy.copy(self.packed))

    def read(self, name: str, expert: int) -> Tensor:
        """`stack[expert]`, in BF16 or, if it is a bias, in FP32."""
        if expert not in self.own:
            raise ValueError("an expert_parallel rank lacks the others' experts: save the adapter, not the whole model")
        is_bias, slot = name.endswith("_bias"), expert - self.own.start
        dtype = torch.float32 if is_bias else torch.bfloat16
        result = torch.empty(self.layout.shapes[name][1:], dtype=dtype, device="cpu")
        outputs_first = result.T if self.layout.transposed and not is_bias else result
        for projection, rows in self.layout.parts(name.removesuffix("_bias")).items():
            outputs_first[rows] = (self.packed.unpack_bias if is_bias else self.packed.unpack)(slot, projection)
        if loras := self.merged.get(name):
            with torch.autocast("cpu", enabled=False):
                products = (lora.scale * lora.b[expert].float() @ lora.a[expert].float() for lora in loras)
                outputs_first.copy_(sum(products, outputs_first.float()))
        return result

    def write(self, name: str, of: Callable[[int], Tensor]) -> None:
        """`of(expert)` gives the new `stack[expert]`. The same values leave the format, and a mapped file, alone."""
        if any(not torch.equal((old := self.read(name, e)), of(e).to(old)) for e in self.own):
            self._repack({name: of})

    def merge(self, name: str, lora: Lora) -> None:
        self.merged = self.merged | {name: (*self.merged.get(name, ()), lora)}

    def unmerge(self, name: str, lora: Lora) -> None:
        others = tuple(other for other in self.merged.get(name, ()) if other is not lora)
        if len(others) == len(self.merged.get(name, ())):  # a write has settled it
            others = (*others, replace(lora, scale=-lora.scale))
        self.merged = self.merged | {name: others}

    def settle(self) -> None:
        """Packs the merged weights. Quantised experts become BF16: quantising the sum would lose most of an adapter."""
        if any(self.merged.values()):
            self._repack({})

    def _repack(self, changed: dict[str, Callable[[int], Tensor]]) -> None:
        plain = self.packed.empty_bf16()
        for name in self.layout.shapes:
            store_stack(plain, self.layout, self.own, name, changed.get(name) or partial(self.read, name))
        self.packed.take_over(plain)
        self.merged = {}
