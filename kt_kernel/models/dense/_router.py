"""Routers call `F.linear` on a weight of their own, which in BF16 is very slow on most CPUs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kt_kernel.models._positions import project_selected
from kt_kernel.models.dense._linear import is_plain_step, plain_layer
from kt_kernel.models.dense._modules import KernelModule
from kt_kernel.ops._decoding import is_weight_for, one_op
from kt_kernel.ops.dense._linear import decode_plain, linear


class _OurLinear(TorchFunctionMode):
    def __init__(self, router: KernelModule) -> None:
        super().__init__()
        self.router = router

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        return (partial(_linear, self.router) if func is F.linear else func)(*args, **kwargs or {})


def _linear(router: KernelModule, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None and is_plain_step(router, input) and is_weight_for(input, weight, 2):
        return decode_plain(input, router.kernel_threads, weight, None, None, None, 1.0)
    return _project(router, input, weight, bias)


@one_op
def _project(router: KernelModule, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer = plain_layer(input, weight, bias, router.kernel_threads)
    if layer is None or layer.dtype != torch.bfloat16:
        return F.linear(input, weight, bias)
    return project_selected(router, partial(linear, layer=layer), input)


class Router(KernelModule):
    part = "router"

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        has_matrix = any(parameter.dim() == 2 for parameter in module.parameters(recurse=False))
        return has_matrix and type(module).__name__.endswith(("Router", "Gate", "Gating"))

    def forward(self, *args: Any, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        with _OurLinear(self):
            return super().forward(*args, **kwargs)
