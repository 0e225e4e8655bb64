"""Updates during backward: who updates which parameter, and the refusal of all that needs whole gradients."""

import math
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.base._private import tensor_without_data

NO_ACCUMULATION = (
    "AdamW(in_backward=True) updates a parameter as its gradient arrives, so it cannot accumulate a second one: call "
    "step() after each backward (gradient_accumulation_steps=1), use each layer once in it, or leave in_backward off"
)
_NO_CLIPPING = (
    "AdamW(in_backward=True) keeps no gradients, so they cannot be clipped by their global norm, read or accumulated: "
    "turn clipping off (max_grad_norm=0) and call step() after each backward, or leave in_backward off"
)


class Updater(Protocol):
    def begin_update(self, parameter: Tensor) -> _core.AdamWStep:
        """The core's step, which the caller must run."""

    def update(self, parameter: Tensor) -> None: ...


# By a parameter's id, which stays its own for as long as the updater holds it.
_updaters: weakref.WeakValueDictionary[int, Updater] = weakref.WeakValueDictionary()


class _UnknownNorm(Tensor):
    """A NaN. Clipping divides its limit by the norm, and Trainer gives an infinite limit when it only logs the norm."""

    def __rtruediv__(self, limit: float) -> Tensor:  # type: ignore[override]
        if not math.isinf(limit):
            raise RuntimeError(_NO_CLIPPING)
        return torch.ones((), device=self.device)


class Spent(Tensor):
    """A parameter's `grad` from its update until `step`. With None there, clipping would quietly do nothing."""

    @staticmethod
    def __new__(cls: type, parameter: Tensor) -> "Spent":
        return tensor_without_data(cls, parameter, parameter.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.overloadpacket is torch.ops.aten.linalg_vector_norm:
            return torch.full((), math.nan, device=args[0].device).as_subclass(_UnknownNorm)
        if op.overloadpacket is torch.ops.aten.mul_ and args[1] == 1:
            return args[0]
        raise RuntimeError(NO_ACCUMULATION if op.overloadpacket is torch.ops.aten.add_ else _NO_CLIPPING)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return "<a gradient that an update in backward has used up>"


def updater_of(parameter: Tensor) -> Updater | None:
    return _updaters.get(id(parameter))


def _on_gradient(parameter: Tensor) -> None:
    if (updater := updater_of(parameter)) and parameter.grad is not None and not isinstance(parameter.grad, Spent):
        updater.update(parameter)
        parameter.grad = Spent(parameter)


def set_updater(parameter: Tensor, updater: Updater | None) -> None:
    """The newest optimizer of a parameter decides. Its hook stays, and does nothing once the updater has gone."""
    if updater is None:
        _updaters.pop(id(parameter), None)
    elif parameter.requires_grad:
        _updaters[id(parameter)] = updater
        parameter.register_post_accumulate_grad_hook(_on_gradient)
