"""Finds the layers that still run in PyTorch, by watching the model's own code on tensors without values."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kt_kernel.models.dense._router import Router
from kt_kernel.ops._memory import tensors_in
from kt_kernel.train._activations import Shape, count_activations
from kt_kernel.train._footprint import Sizes
from kt_kernel.train._hollow import Hollow
from kt_kernel.train._settings import Settings

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "baddbmm", "einsum"}
_LARGE_STEPS = _PRODUCTS | {"conv1d", "scaled_dot_product_attention"}
_SHAPE = Shape(1, 16)  # enough tokens for every kernel to take the call


def _calling_module() -> nn.Module | None:
    """The innermost one whose class is not PyTorch's own."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_locals.get("self")
        if isinstance(module, nn.Module) and not hasattr(nn, type(module).__name__):
            return module
        frame = frame.f_back
    return None


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.classes: set[str] = set()

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = getattr(func, "__name__", "")
        if (name in _LARGE_STEPS or name == "topk") and any(isinstance(one, Hollow) for one in tensors_in(args)):
            module = _calling_module()
            if not isinstance(module, Router) and (name != "topk" or type(module).__name__.endswith("Indexer")):
                self.classes.add(type(module).__name__)
        return func(*args, **kwargs or {})


def left_to_pytorch(sizes: Sizes, settings: Settings) -> list[str]:
    """The classes of the text's layers in which PyTorch multiplies matrices, convolves, attends or selects keys.

    This is of a training step in BF16. Routers do not count.
    """
    with _Watch() as watch:
        count_activations(sizes, settings, _SHAPE, torch.bfloat16)
    return sorted(watch.classes)
