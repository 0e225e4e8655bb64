"""Experts whose own weights are trained. They lie in ordinary host tensors, which every call reads afresh."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel.ops._layout import Layout
from kt_kernel.ops._memory import lasting_zeros
from kt_kernel.ops._packed import PROJECTIONS, Projection
from kt_kernel.ops._tensors import CORE_DTYPES


def _outputs_first(layout: Layout, name: str, stack: Tensor) -> Tensor:
    """Between a parameter's shape and `[experts, out, ...]`, either way."""
    return stack.mT if layout.transposed and not name.endswith("_bias") else stack


def require_trainable_dtype(dtype: torch.dtype) -> None:
    if dtype not in CORE_DTYPES:
        raise TypeError(f"the experts' weights are trained in bfloat16 or float32, not in {dtype}")


def _empty_stack(layout: Layout, name: str, count: int, dtype: torch.dtype) -> Tensor:
    """Whatever the parameter's shape, its memory has a row for each output, as the kernels read it."""
    require_trainable_dtype(dtype)
    shape = _outputs_first(layout, name, torch.empty(count, *layout.shapes[name][1:], device="meta")).shape
    return _outputs_first(layout, name, lasting_zeros(shape, dtype)).detach()


class TrainedCall(NamedTuple):
    """`stacks` follow `layout.shapes`. In backward so do `targets`: each a gradient, an AdamW step, or None."""

    layout: Layout
    slots: Tensor  # of these experts in the packed layer
    stacks: Sequence[Tensor]
    targets: Sequence[Any] = ()

    def by_projection(self, values: Sequence[object], suffix: str = "") -> list[Any]:
        """Of a value for each stack, those of the weights or of the "_bias", for gate, up and down. Tensors are cut."""
        named, parts = dict(zip(self.layout.shapes, values, strict=True)), {}
        for name in self.layout.parameters:
            value = named.get(key := name + suffix)
            for projection, rows in self.layout.parts(name).items():
                parts[projection] = value
                if isinstance(value, Tensor):
                    parts[projection] = _outputs_first(self.layout, key, value.detach())[:, rows]
        return [parts.get(projection) for projection in PROJECTIONS]


@dataclass(eq=False)
class Trained:
    """`stacks` have the stock parameters' names, and their shapes but for the number of experts.

    Those that a module has as parameters are these very objects. It takes `store` and `store_bias` as `PackedExperts`
    does, so a checkpoint can stream into it.
    """

    layout: Layout
    slots: tuple[int, ...]  # ascending
    stacks: dict[str, Tensor]

    @classmethod
    def empty(cls, layout: Layout, slots: Sequence[int], dtype: torch.dtype) -> "Trained":
        return cls(
            layout, tuple(slots), {name: _empty_stack(layout, name, len(slots), dtype) for name in layout.shapes}
        )

    @property
    def has_bias(self) -> bool:
        return self.layout.has_bias

    def of(self, name: str, slot: int) -> Tensor:
        """One expert's part of a stack, to read or to write."""
        return self.stacks[name].detach()[self.slots.index(slot)]

    def _store(self, slot: int, projection: Projection, suffix: str, values: Tensor) -> None:
        name = next(name for name, projections in self.layout.parameters.items() if projection in projections)
        target = _outputs_first(self.layout, name + suffix, self.of(name + suffix, slot))
        target[self.layout.parts(name)[projection]] = values

    def store(self, slot: int, projection: Projection, weight: Tensor) -> None:
        self._store(slot, projection, "", weight)

    def store_bias(self, slot: int, projection: Projection, bias: Tensor) -> None:
        self._store(slot, projection, "_bias", bias)

    def clone(self) -> "Trained":
        return Trained(self.layout, self.slots, {name: stack.detach().clone() for name, stack in self.stacks.items()})

    def for_call(self) -> TrainedCall:
        for name, stack in self.stacks.items():
            if not _outputs_first(self.layout, name, stack.detach()).is_contiguous():  # after `stack.data = ...`
                stack.data = _empty_stack(self.layout, name, len(stack), stack.dtype).copy_(stack.detach())
        slots = torch.tensor(self.slots, dtype=torch.int64, device="cpu")
        return TrainedCall(self.layout, slots, list(self.stacks.values()))
