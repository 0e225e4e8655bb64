"""What runs when a module is called: a `forward` of its own, which survives copying and pickling, and hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def set_forward(module: nn.Module, forward: Callable[..., Any], *settings: Any) -> bool:
    """Calls become `forward(module, *settings, ...)`. False if another library has given the module a `forward`."""
    if "forward" in vars(module) and settings_of(module, forward) is None:
        return False
    module.forward = partial(forward, module, *settings)
    return True


def settings_of(module: nn.Module, forward: Callable[..., Any]) -> tuple[Any, ...] | None:
    """None unless the module has this `forward`."""
    own = vars(module).get("forward")
    return own.args[1:] if isinstance(own, partial) and own.func is forward else None


def has_hooks(module: nn.Module) -> bool:
    """Forward ones. Only a new hook's handle shows the others."""
    for register in (module.register_forward_pre_hook, module.register_forward_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False
