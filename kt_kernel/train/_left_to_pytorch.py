"""Finds the layers that still run in PyTorch, by watching the model's own code on tensors without values."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kt_kernel.models.dense._router import Router
from kt_kernel.ops._memory import tensors_in
from kt_kernel.train._activations import Shape, count_activations
from kt_kernel.train._footprint import Sizes
from kt_kernel.train._hollow import Hollow
from kt_kernel.train._settings import Settings

_PRODUCTS = {getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "addmm", "bmm", "baddbmm")}
_LARGE_STEPS = _PRODUCTS | {torch.einsum, F.linear, F.conv1d, F.scaled_dot_product_attention}
_CHOICES = {torch.topk, Tensor.topk}  # These are large only in an indexer.
_SHAPE = Shape(1, 16)  # enough tokens for every kernel to take the call


def _calling_module() -> nn.Module | None:
    """The innermost one that has weights, and whose class is not PyTorch's own."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_locals.get("self")
        if isinstance(module, nn.Module) and not hasattr(nn, type(module).__name__) and list(module.parameters()):
            return module
        frame = frame.f_back
    return None


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.classes: set[str] = set()

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if (func in _LARGE_STEPS or func in _CHOICES) and any(isinstance(one, Hollow) for one in tensors_in(args)):
            module = _calling_module()
            is_router = isinstance(module, Router) or type(module).__name__.endswith("Router")
            if not is_router and (func in _LARGE_STEPS or type(module).__name__.endswith("Indexer")):
                self.classes.add(type(module).__name__)
        return func(*args, **kwargs or {})


def left_to_pytorch(sizes: Sizes, settings: Settings) -> list[str]:
    """The classes of the text's layers in which PyTorch multiplies matrices, convolves, attends or selects keys.

    This is of a training step in BF16. Routers do not count.
    """
    with _Watch() as watch:
        count_activations(sizes, settings, _SHAPE, torch.bfloat16)
    return sorted(watch.classes)
