"""The parts of hyper-connections, with which a token has several residual streams of BF16 values.

The ops take any dimensions in place of the tokens. So a gradient of the streams is no view, and autograd adds the next
one to it in place.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import op, set_derivative
from kt_kernel.ops._tensors import Allocate, share_rows
from kt_kernel.ops.dense._deferred import Deferred, Values
from kt_kernel.ops.dense._threads import Threads, runtime_of


def _by_token(*tensors: Tensor) -> list[object]:
    """From [..., streams, width]."""
    return share_rows(*(tensor.flatten(0, -3) for tensor in tensors))


def _in_streams(count: int, *tensors: Tensor) -> list[object]:
    """From [..., streams x width]."""
    return _by_token(*(tensor.unflatten(-1, (count, -1)) for tensor in tensors))


@op("mix_streams", "(Tensor weights, Tensor streams, Tensor? more_weights, Tensor? more, int[] threads) -> Tensor")
def _mix(new: Allocate, weights: Tensor, streams: Tensor, *rest: Any) -> Iterator[Tensor]:
    """`weights @ streams + more_weights @ more`. Without weights of its own, `more` gives the result its shape."""
    more_weights, more, threads = rest
    shape = *weights.shape[:-1], streams.shape[-1]
    yield (result := new(more.shape if more_weights is None and more is not None else shape, streams.dtype))
    second = [None, None if more is None else _by_token(more if more_weights is not None else more.reshape(shape))[0]]
    if more_weights is not None:
        second[0] = _by_token(more_weights.contiguous())[0]
    first = _by_token(weights.contiguous(), streams)
    _core.mix_streams(runtime_of(threads), first, second, *_by_token(result.view(shape)))


@op("mix_streams_backward", "(Tensor grad, Tensor streams, int[] threads) -> Tensor")
def _mix_backward(new: Allocate, grad: Tensor, streams: Tensor, threads: list[int]) -> Iterator[Tensor]:
    """The gradient of the weights."""
    yield (result := new((*grad.shape[:-1], streams.shape[-2]), torch.float32))
    _core.dot_streams(runtime_of(threads), *_by_token(grad, streams, result))


_GATED = "Tensor streams, Tensor gates, int count, int[] threads"


@op("gated_mean", f"({_GATED}) -> Tensor")
def _gate(new: Allocate, streams: Tensor, gates: Tensor, count: int, threads: list[int]) -> Iterator[Tensor]:
    yield (mean := new((*streams.shape[:-1], streams.shape[-1] // count), streams.dtype))
    tensors = *_in_streams(count, streams, gates), *share_rows(mean.flatten(0, -2), None, None)
    _core.gated_mean(runtime_of(threads), *tensors)


@op("gated_mean_backward", f"(Tensor grad, {_GATED}) -> Tensor[]")
def _gate_backward(new: Allocate, grad: Tensor, streams: Tensor, *rest: Any) -> Iterator[list[Tensor]]:
    yield (grads := [new(streams.shape, streams.dtype) for _ in range(2)])
    gates, count, threads = rest
    tensors = *_in_streams(count, streams, gates), *share_rows(grad.flatten(0, -2)), *_in_streams(count, *grads)
    _core.gated_mean(runtime_of(threads), *tensors)


def _iterate(new: Allocate, grad: Tensor | None, matrices: Tensor, *settings: Any) -> Iterator[Tensor]:
    yield (result := new(matrices.shape, torch.float32))
    steps, epsilon, threads = settings
    given, written = _by_token(matrices.contiguous(), result)
    grad_y = None if grad is None else _by_token(grad.contiguous())[0]
    _core.sinkhorn(runtime_of(threads), given, steps, epsilon, grad_y, written)


_SINKHORN = "Tensor matrices, int steps, float epsilon, int[] threads"
op("sinkhorn", f"({_SINKHORN}) -> Tensor")(lambda new, *call: _iterate(new, None, *call))
op("sinkhorn_backward", f"(Tensor grad, {_SINKHORN}) -> Tensor")(_iterate)


def _differentiate_product(
    grad: Tensor, wanted: Sequence[bool], weights: Tensor, streams: Tensor, threads: list[int]
) -> list[Tensor | None]:
    grad = grad.reshape(*weights.shape[:-1], -1)
    return [
        torch.ops.kt_moe.mix_streams_backward(grad, streams, threads) if wanted[0] else None,
        torch.ops.kt_moe.mix_streams(weights.mT, grad, None, None, threads) if wanted[1] else None,
    ]


def _keep_products(_: Tensor, *call: Any) -> Sequence[object]:
    weights, streams, more_weights, more, threads = call
    return weights, streams, more_weights, None if more_weights is None else more, threads


def _differentiate_mix(grad: Tensor, wanted: Sequence[bool], *kept: Any) -> Sequence[Tensor | None]:
    weights, streams, more_weights, more, threads = kept
    grads = _differentiate_product(grad, wanted, weights, streams, threads)
    if more_weights is not None:
        return grads + _differentiate_product(grad, wanted[2:], more_weights, more, threads)
    return [*grads, None, grad if wanted[3] else None]


def _arguments(_: Tensor, *call: object) -> Sequence[object]:
    return call


set_derivative("mix_streams", _keep_products, _differentiate_mix, is_cheap=True)
set_derivative("gated_mean", _arguments, lambda grad, _, *call: torch.ops.kt_moe.gated_mean_backward(grad, *call))
set_derivative("sinkhorn", _arguments, lambda grad, _, *call: [torch.ops.kt_moe.sinkhorn_backward(grad, *call)])


def mix_streams(weights: Tensor, streams: Tensor, threads: Threads) -> Tensor:
    """`weights @ streams` for each token, summed in FP32. `streams` is [..., streams, width]."""
    return torch.ops.kt_moe.mix_streams(weights.float(), streams, None, None, threads.key)


class Mixed(Deferred):
    """The result of `mix_streams`, which `add_streams` never writes to memory. Any other use has its gradient too."""

    weights: Tensor
    streams: Tensor

    @property
    def is_unread_product(self) -> bool:
        return self.contents.cached is None


class _DeferredMix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, streams: Tensor, threads: Threads, shape: tuple[int, ...]) -> Mixed:
        ctx.save_for_backward(weights, streams)
        ctx.threads = threads.key
        return Mixed(
            shape, streams.dtype, Values(lambda: mix_streams(weights.detach(), streams.detach(), threads).view(shape))
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weights, streams = ctx.saved_tensors
        return *_differentiate_product(grads[0], ctx.needs_input_grad, weights, streams, ctx.threads), None, None


def deferred_mix(weights: Tensor, streams: Tensor, threads: Threads, is_flat: bool = False) -> Mixed:
    """If it `is_flat`, the result is [..., streams x width]."""
    weights, (*tokens, count, _), width = weights.float(), weights.shape, streams.shape[-1]
    shape = (*tokens, count * width) if is_flat else (*tokens, count, width)
    mixed: Mixed = _DeferredMix.apply(weights, streams, threads, shape)
    mixed.weights, mixed.streams = weights, streams
    return mixed


def add_streams(mixed: Mixed, other: Tensor, threads: Threads) -> Tensor:
    """`mixed + other`, of one shape, in one pass."""
    more = (other.weights, other.streams) if isinstance(other, Mixed) and other.is_unread_product else (None, other)
    if more[0] is not None and more[0].shape[:-1] != mixed.weights.shape[:-1]:
        more = None, other
    result: Tensor = torch.ops.kt_moe.mix_streams(mixed.weights, mixed.streams, *more, threads.key)
    return result if result.shape == mixed.shape else result.view(mixed.shape)


def gated_mean(streams: Tensor, gates: Tensor, count: int, threads: Threads) -> Tensor:
    """The mean of `sigmoid(gates) * streams` over `count` streams. Both are [..., count x width]."""
    return torch.ops.kt_moe.gated_mean(streams, gates, count, threads.key)


def sinkhorn(matrices: Tensor, steps: int, epsilon: float, threads: Threads) -> Tensor:
    """Divides the columns of these positive FP32 matrices by their sums plus `epsilon`, then the rows, and so on."""
    return torch.ops.kt_moe.sinkhorn(matrices, steps, epsilon, threads.key)
