"""Runs the layers around the experts on our kernels, where they sit on the CPU.

Modules keep their classes, names and parameters. Each gets a `forward` of its own, which looks at every call, and
passes on to the class's whatever the kernels do not cover.
"""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from torch import nn

from kt_kernel.integrations import (
    _merging,  # noqa: F401
    _trl,
)
from kt_kernel.models.dense import (
    _attention,
    _delta_rule,
    _head,
    _linear,
    _norm,
    _router,
)
from kt_kernel.ops.dense._threads import Threads


class Part(NamedTuple):
    name: str
    take_over: Callable[[nn.Module, Threads], bool]


PARTS = (
    Part("linear", _linear.take_over),
    Part("router", _router.take_over),
    Part("attention", _attention.take_over),
    Part("delta rule", _delta_rule.take_over),
    Part("norm", _norm.take_over),
    Part("head and loss", _head.take_over),
)


def take_over(model: nn.Module, threads: Threads) -> dict[str, str]:
    """Returns the part that took each module, by the module's name. The model may be on `meta`."""
    taken: dict[str, str] = {}
    for name, module in model.named_modules():
        tensors = chain(module.parameters(), module.buffers())
        if any(tensor.is_cpu or tensor.is_meta for tensor in tensors):
            taken |= next(({name: part.name} for part in PARTS if part.take_over(module, threads)), {})
    _linear.take_over_adapters(model)
    _trl.watch(model)
    return taken
