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
from kt_kernel.ops.dense._threads import Threads, runtime_of


def _by_token(*tensors: Tensor) -> list[object]:
    """From [..., streams, width]."""
    return share_rows(*(tensor.flatten(0, -3) for tensor in tensors))


def _in_streams(count: int, *tensors: Tensor) -> list[object]:
    """From [..., streams x width]."""
    return _by_token(*(tensor.unflatten(-1, (count, -1)) for tensor in tensors))


@op("mix_streams", "(Tensor weights, Tensor streams, int[] threads) -> Tensor")
def _mix(new: Allocate, weights: Tensor, streams: Tensor, threads: list[int]) -> Iterator[Tensor]:
    yield (result := new((*weights.shape[:-1], streams.shape[-1]), streams.dtype))
    _core.mix_streams(runtime_of(threads), *_by_token(weights.contiguous(), streams, result))


@op("mix_streams_backward", "(Tensor grad, Tensor streams, int[] threads) -> Tensor")
def _mix_backward(new: Allocate, grad: Tensor, streams: Tensor, threads: list[int]) -> Iterator[Tensor]:
    """The gradient of the weights."""
    yield (result := new((*grad.shape[:-1], streams.shape[-2]), torch.float32))
    _core.dot_streams(runtime_of(threads), *_by_token(grad, streams, result))


@op("add_streams", "(Tensor a, Tensor b) -> Tensor")
def _add(new: Allocate, a: Tensor, b: Tensor) -> Iterator[Tensor]:
    yield (result := new(a.shape, a.dtype))
    torch.add(a.detach(), b.detach(), out=result)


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


def _differentiate_mix(grad: Tensor, wanted: Sequence[bool], *call: Any) -> Sequence[Tensor | None]:
    weights, streams, threads = call
    return (
        torch.ops.kt_moe.mix_streams_backward(grad, streams, threads) if wanted[0] else None,
        torch.ops.kt_moe.mix_streams(weights.mT, grad, threads) if wanted[1] else None,
    )


def _arguments(_: Tensor, *call: object) -> Sequence[object]:
    return call


set_derivative("mix_streams", _arguments, _differentiate_mix, is_cheap=True)
set_derivative("add_streams", lambda *_: (), lambda grad, _: (grad, grad), is_cheap=True)
set_derivative("gated_mean", _arguments, lambda grad, _, *call: torch.ops.kt_moe.gated_mean_backward(grad, *call))
set_derivative("sinkhorn", _arguments, lambda grad, _, *call: [torch.ops.kt_moe.sinkhorn_backward(grad, *call)])


def mix_streams(weights: Tensor, streams: Tensor, threads: Threads) -> Tensor:
    """`weights @ streams` for each token, summed in FP32. `streams` is [..., streams, width]."""
    return torch.ops.kt_moe.mix_streams(weights.float(), streams, threads.key)


def add_streams(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, of one shape, in recycled memory. Blocks of this size would leave large gaps in the C allocator's."""
    return torch.ops.kt_moe.add_streams(a, b)


def gated_mean(streams: Tensor, gates: Tensor, count: int, threads: Threads) -> Tensor:
    """The mean of `sigmoid(gates) * streams` over `count` streams. Both are [..., count x width]."""
    return torch.ops.kt_moe.gated_mean(streams, gates, count, threads.key)


def sinkhorn(matrices: Tensor, steps: int, epsilon: float, threads: Threads) -> Tensor:
    """Divides the columns of these positive FP32 matrices by their sums plus `epsilon`, then the rows, and so on."""
    return torch.ops.kt_moe.sinkhorn(matrices, steps, epsilon, threads.key)
