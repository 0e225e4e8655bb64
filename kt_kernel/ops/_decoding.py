"""Tells a step of generation from other calls.

Such a step has a few rows and no gradient. The dispatcher, autograd and reshaping would take longer than its kernels,
so the layers call those directly. Attention and the experts' adapters of a single token have kernels of their own.
The others give the same bits either way.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor, nn

_MOST_ROWS = 64
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Recorder(Protocol):
    def call(self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> Any: ...


recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def one_op(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a function that a replay of the step calls as a whole. PyTorch does not see what the core does in it."""

    @functools.wraps(function)
    def marked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling() or (recording := recorder.get()) is None:
            return function(*args, **kwargs)
        return recording.call(function, args, kwargs)

    return marked


def needs_no_graph() -> bool:
    """Whether nothing records the ops, to differentiate or to compile them."""
    return not (torch.compiler.is_compiling() or torch.is_grad_enabled())


def is_plain_bf16(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.dtype is torch.bfloat16 and tensor.is_cpu


def is_decoding(x: Tensor, most_rows: int = _MOST_ROWS) -> bool:
    """`x` is a layer's input."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    if not (x.dtype is torch.bfloat16 and x.is_cpu and x.is_contiguous()):
        return False
    return 0 < len(shape := x.shape) <= 4 and 0 < x.numel() <= most_rows * shape[-1]


def is_weight_for(x: Tensor, weight: Tensor, dimensions: int) -> bool:
    """Whether the core can read this parameter in place, along the rows of an `x` that `is_decoding`."""
    if type(weight) is not nn.Parameter or weight.dtype is not x.dtype or not weight.is_cpu:
        return False
    return len(shape := weight.shape) == dimensions and shape[-1] == x.shape[-1] and weight.is_contiguous()
