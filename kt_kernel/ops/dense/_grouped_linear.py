"""A linear layer with a separate matrix for each group of its inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kt_kernel.ops._library import in_places, op, set_derivative
from kt_kernel.ops._tensors import Allocate
from kt_kernel.ops.dense._linear import Layer
from kt_kernel.ops.dense._threads import Threads

# `x` is [tokens, groups, inputs], and `weight` [groups, outputs, inputs].


def _layers(weight: Tensor, threads: list[int]) -> Iterator[tuple[int, Layer]]:
    return enumerate(Layer(matrix, None, None, None, None, 1.0, 0.0, torch.bfloat16, threads) for matrix in weight)


@op("grouped_linear", "(Tensor x, Tensor weight, int[] threads) -> Tensor")
def _forward(new: Allocate, x: Tensor, weight: Tensor, threads: list[int]) -> Iterator[Tensor]:
    yield (y := new((*x.shape[:2], weight.shape[1]), torch.bfloat16))
    for group, layer in _layers(weight, threads):
        layer.forward(x[:, group], (y[:, group], y.new_empty(0)))


@op(
    "grouped_linear_backward",
    "(Tensor grad_y, Tensor? x, Tensor weight, int[] threads, ScalarType x_dtype, bool[] wanted) -> Tensor[]",
)
def _backward(
    new: Allocate, grad_y: Tensor, x: Tensor | None, weight: Tensor, *settings: Any
) -> Iterator[list[Tensor]]:
    threads, x_dtype, wanted = settings
    grad_x = new((*grad_y.shape[:2], weight.shape[2]), x_dtype) if wanted[0] else None
    grad_weight = new(weight.shape, weight.dtype) if wanted[1] else None
    yield [grad for grad in (grad_x, grad_weight) if grad is not None]
    for group, layer in _layers(weight, threads):
        inputs, grad_inputs = (None if tensor is None else tensor[:, group] for tensor in (x, grad_x))
        grads = grad_inputs, None if grad_weight is None else grad_weight[group], None, None, None
        layer.backward(inputs, grad_y.new_empty(0), grad_y[:, group], grads)


def _keep(_: Tensor, x: Tensor, weight: Tensor, threads: list[int]) -> Sequence[object]:
    return x if weight.requires_grad else None, weight, threads, x.dtype


def _differentiate(grad_y: Tensor, wanted: Sequence[bool], *kept: Any) -> Sequence[Tensor | None]:
    return in_places(torch.ops.kt_moe.grouped_linear_backward(grad_y, *kept, wanted[:2]), wanted)


set_derivative("grouped_linear", _keep, _differentiate)


def grouped_linear(x: Tensor, weight: Tensor, threads: Threads) -> Tensor:
    """From [..., groups x inputs] to BF16 [..., groups x outputs]."""
    y = torch.ops.kt_moe.grouped_linear(x.reshape(-1, len(weight), weight.shape[2]), weight, threads.key)
    return y.view(*x.shape[:-1], -1)
