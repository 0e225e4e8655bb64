"""The parts of hyper-connections, with which a token has several residual streams.

In the ops, streams are BF16 [tokens, streams, width]. The functions take any dimensions in place of the tokens.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import op, set_derivative
from kt_kernel.ops._tensors import Allocate, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of


@op("mix_streams", "(Tensor weights, Tensor streams, int[] threads) -> Tensor")
def _mix(new: Allocate, weights: Tensor, streams: Tensor, threads: list[int]) -> Iterator[Tensor]:
    yield (result := new((*weights.shape[:2], streams.shape[2]), streams.dtype))
    _core.mix_streams(runtime_of(threads), *share_rows(weights.contiguous(), streams, result))


@op("mix_streams_backward", "(Tensor grad, Tensor streams, int[] threads) -> Tensor")
def _mix_backward(new: Allocate, grad: Tensor, streams: Tensor, threads: list[int]) -> Iterator[Tensor]:
    """The gradient of the weights."""
    yield (result := new((*grad.shape[:2], streams.shape[1]), torch.float32))
    _core.dot_streams(runtime_of(threads), *share_rows(grad, streams, result))


@op("gated_mean", "(Tensor streams, Tensor gates, int[] threads) -> Tensor")
def _gate(new: Allocate, streams: Tensor, gates: Tensor, threads: list[int]) -> Iterator[Tensor]:
    yield (mean := new((streams.shape[0], streams.shape[2]), streams.dtype))
    _core.gated_mean(runtime_of(threads), *share_rows(streams, gates, mean, None, None))


@op("gated_mean_backward", "(Tensor grad, Tensor streams, Tensor gates, int[] threads) -> Tensor[]")
def _gate_backward(
    new: Allocate, grad: Tensor, streams: Tensor, gates: Tensor, threads: list[int]
) -> Iterator[list[Tensor]]:
    yield (grads := [new(streams.shape, streams.dtype) for _ in range(2)])
    _core.gated_mean(runtime_of(threads), *share_rows(streams, gates, grad, *grads))


def _iterate(new: Allocate, grad: Tensor | None, matrices: Tensor, *settings: Any) -> Iterator[Tensor]:
    yield (result := new(matrices.shape, torch.float32))
    steps, epsilon, threads = settings
    tensors = share_rows(matrices.contiguous(), None if grad is None else grad.contiguous(), result)
    _core.sinkhorn(runtime_of(threads), tensors[0], steps, epsilon, *tensors[1:])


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


set_derivative("mix_streams", _arguments, _differentiate_mix)
set_derivative("gated_mean", _arguments, lambda grad, _, *call: torch.ops.kt_moe.gated_mean_backward(grad, *call))
set_derivative("sinkhorn", _arguments, lambda grad, _, *call: [torch.ops.kt_moe.sinkhorn_backward(grad, *call)])


def mix_streams(weights: Tensor, streams: Tensor, threads: Threads) -> Tensor:
    """`weights @ streams` for each token, summed in FP32."""
    mixed = torch.ops.kt_moe.mix_streams(weights.float().flatten(0, -3), streams.flatten(0, -3), threads.key)
    return mixed.unflatten(0, streams.shape[:-2])


def gated_mean(streams: Tensor, gates: Tensor, threads: Threads) -> Tensor:
    """The mean of `sigmoid(gates) * streams` over the streams."""
    mean = torch.ops.kt_moe.gated_mean(streams.flatten(0, -3), gates.flatten(0, -3), threads.key)
    return mean.unflatten(0, streams.shape[:-2])


def sinkhorn(matrices: Tensor, steps: int, epsilon: float, threads: Threads) -> Tensor:
    """Divides the columns of these positive FP32 matrices by their sums plus `epsilon`, then the rows, and so on."""
    return torch.ops.kt_moe.sinkhorn(matrices.flatten(0, -3), steps, epsilon, threads.key).view(matrices.shape)
