"""A BF16 linear weight that the cache can drop.

It stays row-major, as the parameter of a model that fits does. Packed BF16 would be summed in another order, and so
give other bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._formats import WeightFormat
from kt_kernel.ops._memory import interleaved_bytes
from kt_kernel.ops._store import Held, held


class PlainMatrix:
    """The memory of such a weight, as a member of the cache. Its slot is a tensor of bytes."""

    _slot: Tensor | None = None

    def __init__(self, shape: tuple[int, int], runtime: _core.Runtime) -> None:
        self._runtime = runtime
        self.shape, self.nbytes = shape, shape[0] * shape[1] * torch.bfloat16.itemsize

    @property
    def values(self) -> Tensor:
        assert self._slot is not None
        return self._slot[: self.nbytes].view(torch.bfloat16).view(self.shape)

    def new_slot(self, sizes: Sequence[int], is_inherited: bool) -> Tensor:
        return interleaved_bytes(self._runtime, sizes[0] if sizes else self.nbytes)

    def occupy(self, slot: Tensor) -> None:
        self._slot = slot

    def vacate(self) -> Tensor | None:
        slot, self._slot = self._slot, None
        return slot


class PlainLinear(Held):
    """The linear op takes its handle as it does that of a `PackedLinear`."""

    weight_format = WeightFormat()

    def __init__(self, out_features: int, in_features: int, runtime: _core.Runtime) -> None:
        self.matrix = PlainMatrix((out_features, in_features), runtime)
        self._register(self.matrix)

    def shape_of(self, projection: str) -> tuple[int, int]:
        return self.matrix.shape

    def unpack(self, expert: int, projection: str) -> Tensor:
        with held(self.handle):
            return self.matrix.values.clone()


def is_plain_matrix(handle: Tensor) -> bool:
    """Whether the handle is that of a `PlainLinear`, and not of packed weights."""
    return isinstance(vars(handle).get("core"), PlainMatrix)
