"""Two small linear layers that read one wide input. As one product, they read it once and give it one gradient."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel.ops._library import in_places, op, set_derivative
from kt_kernel.ops._plain import is_plain_matrix
from kt_kernel.ops._store import held
from kt_kernel.ops._tensors import Allocate
from kt_kernel.ops.dense._linear import Layer

# Each op joins the weights anew, so that no copy of them waits for backward. A streamed one comes as its handle.
_CALL = "Tensor x, Tensor? a, Tensor? b, Tensor first, Tensor second, int[] shape, float scale, int[] threads"


class _Pair(NamedTuple):
    """The arguments of an op that follow its input."""

    a: Tensor | None
    b: Tensor | None
    first: Tensor
    second: Tensor
    shape: list[int]
    scale: float
    threads: list[int]

    def outline(self) -> Layer:
        """It has the shapes of the joined layer, and not yet its weight."""
        return Layer(self.first, None, self.a, self.b, None, self.scale, 0.0, torch.bfloat16, self.threads, self.shape)

    def joined(self) -> Layer:
        with ExitStack() as holding:
            parts = [one if one.dim() else holding.enter_context(held(one)).values for one in (self.first, self.second)]
            return self.outline()._replace(weight=torch.cat(parts), packed_shape=())


@op("joined_linear", f"({_CALL}) -> (Tensor, Tensor)")
def _forward(new: Allocate, x: Tensor, *fields: Any) -> Iterator[tuple[Tensor, Tensor]]:
    pair = _Pair(*fields)
    yield (results := pair.outline().results(x.shape[0], new))
    pair.joined().forward(x, results)


@op("joined_linear_backward", f"(Tensor grad_y, bool[] wanted, Tensor projected, {_CALL}) -> Tensor[]")
def _backward(
    new: Allocate, grad_y: Tensor, wanted: list[bool], projected: Tensor, x: Tensor, *fields: Any
) -> Iterator[list[Tensor]]:
    pair = _Pair(*fields)
    grads = pair.outline().gradients(x.shape[0], x.dtype, [wanted[0], False, False, *wanted[1:]], new)
    yield [grad for grad in grads if grad is not None]
    pair.joined().backward(x, projected, grad_y, grads)


def _differentiate(grad_y: Tensor, wanted: Sequence[bool], *kept: Any) -> Sequence[Tensor | None]:
    wanted = [*wanted, False, False][:3]
    return in_places(torch.ops.kt_moe.joined_linear_backward(grad_y, wanted, *kept), wanted)


set_derivative("joined_linear", lambda results, *call: (results[1], *call), _differentiate)


def can_join(first: Layer, second: Layer) -> bool:
    """For BF16 layers. Their weights must be plain and frozen, and their adapters alike.

    Joining changes the last bits of a gradient, so it must not depend on whether a weight is streamed.
    """
    for one in (first, second):
        is_plain = not one.packed_shape or is_plain_matrix(one.weight)
        if not is_plain or one.weight.requires_grad or one.bias is not None or one.dropout:
            return False
    return bool(first.rank) == bool(second.rank) and first.scale == second.scale


def joined_linear(x: Tensor, first: Layer, second: Layer) -> Tensor:
    """The results of two layers that `can_join`, side by side."""
    a, b = [[one for one in pair if one is not None] for pair in ((first.a, second.a), (first.b, second.b))]
    adapter = (torch.cat(a), torch.block_diag(*b)) if a else (None, None)
    shape = first.shape[0] + second.shape[0], first.shape[1]
    call = x.flatten(0, -2), *adapter, first.weight, second.weight, shape, first.scale, first.threads
    return torch.ops.kt_moe.joined_linear(*call)[0].view(*x.shape[:-1], -1)
