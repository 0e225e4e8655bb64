"""Packed experts require a gradient as stock's do, but are unpacked only once something is going to train them.

An optimizer that is given them is such a thing. Importing this makes every optimizer say so.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kt_kernel.base._patching import around
from kt_kernel.ops._memory import require_memory
from kt_kernel.weights._packed_tensor import PackedStack

_HOW_TO_FREEZE = (
    "The experts require a gradient, as in stock transformers. To train the rest of the model alone, call "
    "requires_grad_(False) on each experts module first"
)


def waiting_stacks(parameters: Iterable[Any]) -> list[PackedStack]:
    """Those that require a gradient and are still packed."""
    return [one for one in parameters if isinstance(one, PackedStack) and one.requires_grad]


def unfreeze(waiting: list[PackedStack], copies: int = 1) -> None:
    """All of them, or none and an error. Training will need memory for this many `copies` beside the weights."""
    try:
        for stack in waiting:
            stack.require_trainable()
        layers = {stack.stacks: stack.dtype for stack in waiting}
        growth = sum(stacks.growth(len(stacks.own), dtype) for stacks, dtype in layers.items())
        require_memory(growth + copies * sum(stack.nbytes for stack in waiting), "training the experts' own weights")
    except (ValueError, TypeError, MemoryError) as error:
        raise type(error)(f"{error}. {_HOW_TO_FREEZE}") from None
    for stack in waiting_stacks(waiting):
        stack.requires_grad_()


def unfreeze_if_trainable(parameters: Iterable[Any]) -> None:
    """For when no optimizer has them yet. If they cannot be trained, the one that is given them will say so."""
    if waiting := waiting_stacks(parameters):
        with suppress(ValueError, TypeError):
            unfreeze(waiting)


@around(torch.optim.Optimizer, "add_param_group")
def _add_param_group(stock: Callable[..., None], optimizer: Any, param_group: dict[str, Any]) -> None:
    if isinstance(param_group, dict) and not isinstance(given := param_group.get("params", set()), set):
        param_group["params"] = [given] if isinstance(given, Tensor) else list(given)  # as PyTorch leaves it
        if waiting := waiting_stacks(one[-1] if isinstance(one, tuple) else one for one in param_group["params"]):
            # PyTorch's Adam takes its two moments at the first step, where the system would end the process.
            unfreeze(waiting, 3 if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) else 1)
    stock(optimizer, param_group)
