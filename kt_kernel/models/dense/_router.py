"""Routers call `F.linear` on a weight of their own, which in BF16 is very slow on most CPUs."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kt_kernel.models.dense._forwards import set_forward
from kt_kernel.models.dense._linear import plain_layer
from kt_kernel.ops.dense._linear import linear
from kt_kernel.ops.dense._threads import Threads

_ROUTER = re.compile(r"(Router|Gate|Gating)$")


def take_over(module: nn.Module, threads: Threads) -> bool:
    has_matrix = any(parameter.dim() == 2 for parameter in module.parameters(recurse=False))
    return has_matrix and bool(_ROUTER.search(type(module).__name__)) and set_forward(module, _forward, threads)


class _OurLinear(TorchFunctionMode):
    def __init__(self, threads: Threads) -> None:
        super().__init__()
        self.threads = threads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        layer = plain_layer(input, weight, bias, self.threads)
        return linear(input, layer) if layer and layer.dtype == torch.bfloat16 else F.linear(input, weight, bias)


def _forward(module: nn.Module, threads: Threads, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return type(module).forward(module, *args, **kwargs)
    with _OurLinear(threads):
        return type(module).forward(module, *args, **kwargs)
