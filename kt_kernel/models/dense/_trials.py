"""Recognises a module by what it computes on small made-up values. The module itself may be on `meta`."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


def trial_values(*shape: int) -> Tensor:
    """FP32 values from -1 to 1 that BF16 holds. They follow no pattern, and need no random generator."""
    numbers = torch.arange(1, math.prod(shape) + 1, dtype=torch.float32, device="cpu")
    return numbers.square().sin().bfloat16().float().view(shape)


def stand_in(module: nn.Module, **attributes: object) -> nn.Module:
    """A copy of `module` in which `attributes` take the place of its own parameters, children and settings."""
    trial = copy.copy(module)
    vars(trial).update(attributes)
    return trial


def agree(stock: Callable[[], object], ours: Tensor | Sequence[Tensor], tolerance: float = 1e-5) -> bool:
    """Whether `stock()` gives these tensors. One that does not even take the trial's values computes something else."""
    try:
        with torch.autocast("cpu", enabled=False):
            found = stock()
    except (RuntimeError, TypeError, ValueError):
        return False
    if isinstance(ours, Tensor):
        found, ours = (found,), (ours,)
    if not isinstance(found, tuple) or [getattr(one, "shape", None) for one in found] != [one.shape for one in ours]:
        return False
    return all(torch.allclose(a.float(), b.float(), tolerance, tolerance) for a, b in zip(found, ours, strict=True))
