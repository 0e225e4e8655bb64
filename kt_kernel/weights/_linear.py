"""A linear layer's packed weight, read and written as its `[out, in]` parameter."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kt_kernel.ops._plain import PlainLinear
from kt_kernel.ops._store import PackedLinear
from kt_kernel.weights._dense import DenseSource
from kt_kernel.weights._tensor import FrozenWeight, Op, Source


class LinearSource(Source):
    """It stays on the CPU, and frozen. Only `copy_` writes it: rounding to codes would lose most of a small change."""

    refusal = "a quantised weight: load the model without dense_weights, or use kt-moe merge"
    writes = (torch.ops.aten.copy_,)

    def __init__(self, packed: PackedLinear) -> None:
        self.packed, self.shape = packed, packed.shape_of("linear")

    def read_into(self, target: Tensor) -> Tensor:
        return target.copy_(self.packed.unpack(0, "linear"))

    def version(self) -> tuple[object, ...]:
        return None, self.packed.handle

    def snapshot(self) -> "LinearSource":
        return type(self)(self.packed)

    def write(self, op: Op, dtype: torch.dtype, other: Tensor, *args: Any, **kwargs: Any) -> None:
        """The same values leave the codes alone, even in a format that nothing quantises to."""
        given = packed_linear_of(other)
        if (
            isinstance(given, PackedLinear)
            and given.weight_format == self.packed.weight_format
            and other.shape == self.shape
        ):
            self.packed = given
            return
        values = (other.unpack() if isinstance(other, FrozenWeight) else other.detach()).cpu().expand(self.shape)
        if not torch.equal(self.packed.unpack(0, "linear").to(values.dtype), values):
            (packed := replace(self.packed)).store(0, "linear", values)
            self.packed = packed

    def assign(self, dtype: torch.dtype, values: Tensor) -> None:
        if isinstance(given := packed_linear_of(values), PackedLinear):
            self.packed = given
        else:
            super().assign(dtype, values)

    def unfreeze(self, weight: FrozenWeight) -> None:
        raise ValueError("a quantised weight cannot be trained: load the model without dense_weights")

    def __str__(self) -> str:
        return str(self.packed.weight_format)


def packed_linear_of(weight: object) -> PackedLinear | PlainLinear | None:
    """None unless `weight` is a linear layer's, and ops take it by a handle."""
    source = weight.source if isinstance(weight, FrozenWeight) else None
    return source.packed if isinstance(source, (LinearSource, DenseSource)) else None


def may_round_inputs(weight: object) -> bool:
    """Whether a packed weight takes 8-bit products if they are asked for. The head's never does."""
    source = weight.source if isinstance(weight, FrozenWeight) else None
    return isinstance(source, LinearSource) or (isinstance(source, DenseSource) and source.in_layer)
