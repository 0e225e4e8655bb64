"""Attention, in memory that is linear in the length."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._tensors import empty
from kt_kernel.ops.dense._operands import refuse_second_derivative, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of


class Visible(NamedTuple):
    """A query sees the keys of its span that are present."""

    spans: Tensor  # int64 [batch, queries, 2]: the first key, and one past the last
    present: Tensor | None = None  # bool [batch, keys]


# Queries, keys, values and the output are [batch x length, heads, width].
_CALL = (
    "Tensor queries, Tensor keys, Tensor values, Tensor spans, Tensor? present, Tensor? sinks, "
    "float scale, int[] threads"
)
# Returns the output, and the base-2 logarithm of each softmax's sum.
torch.library.define("kt_moe::attention", f"({_CALL}) -> (Tensor, Tensor)")
# Returns the gradients of the queries, keys and values, and each output's dot product with its gradient.
torch.library.define(
    "kt_moe::attention_backward",
    f"({_CALL}, Tensor output, Tensor log_sums, Tensor grad_output) -> (Tensor, Tensor, Tensor, Tensor)",
)


def _for_core(*call: Any) -> tuple[_core.Runtime, tuple[Any, ...]]:
    queries, keys, values, spans, present, sinks, scale, threads = call
    flags = None if present is None else present.contiguous().view(torch.uint8)
    return runtime_of(threads), (*share_rows(queries, keys, values, spans.contiguous(), flags, sinks), scale)


def _results(make: Any, queries: Tensor, _: Tensor, values: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, _width = queries.shape
    log_sums = make((spans.shape[0], heads, spans.shape[1]), dtype=torch.float32)
    return make((tokens, heads, values.shape[2]), dtype=queries.dtype), log_sums


@torch.library.impl("kt_moe::attention", "cpu")
def _forward(*call: Any) -> tuple[Tensor, Tensor]:
    results = _results(empty, *call[:4])
    _core.attention(*_for_core(*call), *share_rows(*results))
    return results


@torch.library.register_fake("kt_moe::attention")
def _fake_forward(*call: Any) -> tuple[Tensor, Tensor]:
    return _results(call[0].new_empty, *call[:4])


@torch.library.impl("kt_moe::attention_backward", "cpu")
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    grads = tuple(empty(tensor.shape, tensor.dtype) for tensor in (*arguments[:3], arguments[-2]))
    output, log_sums, grad_output = share_rows(*arguments[-3:])
    _core.attention_backward(*_for_core(*arguments[:-3]), output, log_sums, grad_output, share_rows(*grads))
    return grads


@torch.library.register_fake("kt_moe::attention_backward")
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (*arguments[:3], arguments[-2]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, sinks, output, log_sums = ctx.saved_tensors
    *grads, deltas = torch.ops.kt_moe.attention_backward(*inputs, sinks, *ctx.settings, output, log_sums, grad_output)
    grad_sinks = None
    if ctx.needs_input_grad[5]:
        grad_sinks = -((sinks.float()[:, None] - log_sums * math.log(2)).exp() * deltas).sum((0, 2))
    return *grads, None, None, grad_sinks, None, None


torch.library.register_autograd("kt_moe::attention", _differentiate, setup_context=_setup_context)
torch.library.register_autograd("kt_moe::attention_backward", refuse_second_derivative)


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
    output, _ = torch.ops.kt_moe.attention(*inputs, *visible, sinks, scale, threads.key)
    return output.unflatten(0, (queries.shape[0], -1))
