"""Attention, in memory that is linear in the length."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import op, set_derivative
from kt_kernel.ops._tensors import Allocate, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of


class Visible(NamedTuple):
    """A query sees the keys of its span that are present, and those that are selected for it."""

    spans: Tensor  # int64 [batch, queries, 2]: the first key, and one past the last
    present: Tensor | None = None  # bool [batch, keys]
    selected: Tensor | None = None  # int32 [batch, queries, any count], in any order; -1 stands for no key

    def only(self, queries: Tensor) -> "Visible":
        """Those that have False in `queries`, [batch, queries], see nothing."""
        selected = None if self.selected is None else self.selected.masked_fill(~queries[..., None], -1)
        return Visible(self.spans * queries[..., None], self.present, selected)


# Queries, keys, values and the output are [batch x length, heads, width].
_CALL = (
    "Tensor queries, Tensor keys, Tensor values, Tensor spans, Tensor? present, Tensor? sinks, "
    "Tensor? selected, float scale, int[] threads"
)


def _for_core(*call: Any) -> tuple[_core.Runtime, tuple[object, ...]]:
    queries, keys, values, spans, present, sinks, selected, scale, threads = call
    flags, lists = (None if one is None else one.contiguous().view(torch.uint8) for one in (present, selected))
    tensors = share_rows(queries, keys, values, spans.contiguous(), flags, sinks)
    return runtime_of(threads), (*tensors, scale, *share_rows(lists))


@op("attention", f"({_CALL}) -> (Tensor, Tensor)")
def _forward(new: Allocate, *call: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The output, and the base-2 logarithm of each softmax's sum."""
    queries, _, values, spans = call[:4]
    output = new((*queries.shape[:2], values.shape[2]), queries.dtype)
    log_sums = new((spans.shape[0], queries.shape[1], spans.shape[1]), torch.float32)
    yield output, log_sums
    _core.attention(*_for_core(*call), *share_rows(output, log_sums))


@op("attention_backward", f"({_CALL}, Tensor output, Tensor log_sums, Tensor grad_output) -> Tensor[]")
def _backward(new: Allocate, *arguments: Any) -> Iterator[list[Tensor]]:
    """The gradients of the queries, keys and values, and each output's dot product with its gradient."""
    grads = [new(tensor.shape, tensor.dtype) for tensor in (*arguments[:3], arguments[-2])]
    yield grads
    output, log_sums, grad_output = share_rows(*arguments[-3:])
    _core.attention_backward(*_for_core(*arguments[:-3]), output, log_sums, grad_output, share_rows(*grads))


def _differentiate(grad_output: Tensor, wanted: Sequence[bool], *kept: Any) -> Sequence[Tensor | None]:
    *grads, deltas = torch.ops.kt_moe.attention_backward(*kept, grad_output)
    if not wanted[5]:
        return grads
    sinks, log_sums = kept[5], kept[-1]
    return *grads, None, None, -((sinks.float()[:, None] - log_sums * math.log(2)).exp() * deltas).sum((0, 2))


set_derivative("attention", lambda results, *call: (*call, *results), _differentiate)


def by_token(heads: Tensor) -> Tensor:
    """From transformers' [batch, heads, length, width], which is nearly always a view of this."""
    return heads.transpose(1, 2).flatten(0, 1)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Visible,
    sinks: Tensor | None,
    scale: float,
    threads: Threads,
) -> Tensor:
    """From [batch, heads, length, width] to BF16 [batch, length, heads, width]. A query that sees nothing gives zeros.

    `sinks` has one more score for each head's softmax, which has no value.
    """
    inputs = [by_token(tensor.to(torch.bfloat16)) for tensor in (queries, keys, values)]
    spans, present, selected = visible
    output, _ = torch.ops.kt_moe.attention(*inputs, spans, present, sinks, selected, scale, threads.key)
    return output.unflatten(0, (queries.shape[0], -1))
