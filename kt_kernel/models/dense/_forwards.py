"""Gives a module a `forward` of its own, which survives copying and pickling."""

import copyreg
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn


def set_forward(module: nn.Module, forward: Callable[..., Any], *settings: Any) -> bool:
    """Calls become `forward(module, *settings, ...)`. False if another library has given the module a `forward`."""
    if "forward" in vars(module) and settings_of(module, forward) is None:
        return False
    vars(module).update(forward=_method_of(module), _kt_moe_forward=(forward, settings))
    return True


def settings_of(module: nn.Module, forward: Callable[..., Any]) -> tuple[Any, ...] | None:
    """None unless the module was given this `forward`."""
    given, settings = getattr(module, "_kt_moe_forward", (None, None))
    return settings if given is forward else None


def _call(module: Any, *args: Any, **kwargs: Any) -> Any:
    forward, settings = module._kt_moe_forward
    return forward(module, *settings, *args, **kwargs)


def _method_of(module: nn.Module) -> MethodType:
    """Any other callable would make `torch.compile` start anew for each layer."""
    return MethodType(_call, module)


# For each function that is bound to modules, what binds it again after pickling.
binders: dict[Callable[..., Any], Callable[[Any], MethodType]] = {_call: _method_of}


def _reduce(method: MethodType) -> Any:
    """Pickle looks for a method in the class."""
    bind = binders.get(method.__func__) if isinstance(method.__func__, FunctionType) else None
    return (bind, (method.__self__,)) if bind else method.__reduce__()


copyreg.pickle(MethodType, _reduce)
_call.__name__ = "forward"  # `multiprocessing` pickles methods its own way, and then finds the class's
