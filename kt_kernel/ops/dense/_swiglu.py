"""The activation of a dense MLP. Backward needs only its two inputs, where PyTorch's ops keep up to six tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import op, set_derivative
from kt_kernel.ops._tensors import Allocate, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of

_CALL = "Tensor gate, Tensor up, float limit, int[] threads"


def _rows(*tensors: Tensor) -> list[object]:
    return share_rows(*(tensor.flatten(0, -2) for tensor in tensors))


def _run(gate: Tensor, up: Tensor, limit: float, threads: list[int], *results: object) -> None:
    gate_rows, up_rows = _rows(gate, up)
    _core.swiglu(runtime_of(threads), gate_rows, up_rows, limit, *results)


@op("swiglu", f"({_CALL}) -> Tensor")
def _forward(new: Allocate, gate: Tensor, up: Tensor, limit: float, threads: list[int]) -> Iterator[Tensor]:
    yield (hidden := new(gate.shape, gate.dtype))
    _run(gate, up, limit, threads, *_rows(hidden), None, None)


@op("swiglu_backward", f"(Tensor grad, {_CALL}) -> Tensor[]")
def _backward(new: Allocate, grad: Tensor, *call: Any) -> Iterator[list[Tensor]]:
    gate, up, limit, threads = call
    yield (grads := [new(gate.shape, gate.dtype) for _ in range(2)])
    _run(gate, up, limit, threads, *_rows(grad, *grads))


set_derivative(
    "swiglu", lambda _, *call: call, lambda grad, _, *call: torch.ops.kt_moe.swiglu_backward(grad, *call), is_cheap=True
)


def swiglu(gate: Tensor, up: Tensor, limit: float, threads: Threads) -> Tensor:
    """`silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)`, for BF16 [..., tokens, width]."""
    return torch.ops.kt_moe.swiglu(gate, up, limit, threads.key)
