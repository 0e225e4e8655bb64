"""The pooling with which compressed attention makes one key of each group of tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import op, set_derivative
from kt_kernel.ops._tensors import Allocate, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of

# The values and the gates are [batch, groups, tokens of a group, width].
_CALL = "Tensor values, Tensor gates, Tensor bias, bool overlaps, int[] threads"


def _run(keys: Tensor, grads: Sequence[Tensor | None], *call: Any) -> None:
    values, gates, bias, _, threads = call
    groups = share_rows(values.flatten(0, 1), gates.flatten(0, 1), bias.contiguous())
    written = (None if grad is None else grad.flatten(0, 1) for grad in grads)
    _core.pool_groups(runtime_of(threads), groups, *share_rows(keys, *written))


@op("pool_groups", f"({_CALL}) -> Tensor")
def _forward(new: Allocate, *call: Any) -> Iterator[Tensor]:
    values, overlaps = call[0], call[3]
    yield (keys := new((*values.shape[:2], values.shape[3] // (1 + overlaps)), values.dtype))
    _run(keys, (None, None), *call)


@op("pool_groups_backward", f"(Tensor grad, {_CALL}) -> Tensor[]")
def _backward(new: Allocate, grad: Tensor, *call: Any) -> Iterator[list[Tensor]]:
    yield (grads := [new(tensor.shape, tensor.dtype) for tensor in call[:2]])
    _run(grad, grads, *call)


def _differentiate(grad: Tensor, wanted: Sequence[bool], *call: Any) -> Sequence[Tensor | None]:
    grad_values, grad_gates = torch.ops.kt_moe.pool_groups_backward(grad, *call)
    return grad_values, grad_gates, grad_gates.sum((0, 1), dtype=torch.float32) if wanted[2] else None


set_derivative("pool_groups", lambda _, *call: call, _differentiate)


def pool_groups(values: Tensor, gates: Tensor, bias: Tensor, overlaps: bool, threads: Threads) -> Tensor:
    """From BF16 [batch, length, width], the mean of each group's values under the softmax of `gates + bias`.

    `bias` has a row for each token of a group, and zeros complete the last group. If the groups overlap, the first half
    of a group's columns goes into the next group's key, and the second half into its own.
    """
    missing = -values.shape[1] % len(bias)
    whole = (F.pad(tensor, (0, 0, 0, missing)) if missing else tensor for tensor in (values, gates))
    groups = (tensor.unflatten(1, (-1, len(bias))) for tensor in whole)
    return torch.ops.kt_moe.pool_groups(*groups, bias.float(), overlaps, threads.key)
