"""Puts our code around a public function of another library, where that has no hook."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """From now on, `owner.name` calls the decorated function, with what it was before as a first argument."""

    def install(ours: Callable[..., Any]) -> Callable[..., Any]:
        found = inspect.getattr_static(owner, name)
        stock = found.__func__ if isinstance(found, classmethod | staticmethod) else found

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return ours(stock, *args, **kwargs)

        if inspect.ismodule(owner) and inspect.isfunction(stock):
            stock.__qualname__ += ".__wrapped__"  # where pickle now finds it, for whoever still holds it
        setattr(owner, name, patched if stock is found else type(found)(patched))
        return ours

    return install


def _redirect(*args: Any, _kt_moe_target: Any, **kwargs: Any) -> Any:
    return _kt_moe_target(*args, **kwargs)


def within(function: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `around`, but the function itself changes, so this also reaches whoever has imported it by name already."""

    def install(ours: Callable[..., Any]) -> Callable[..., Any]:
        inner: Any = inspect.unwrap(function)
        stock = FunctionType(inner.__code__, inner.__globals__, None, inner.__defaults__, inner.__closure__)
        stock.__kwdefaults__, inner.__signature__ = inner.__kwdefaults__, inspect.signature(inner)
        inner.__code__, inner.__kwdefaults__ = _redirect.__code__, {"_kt_moe_target": functools.partial(ours, stock)}
        return ours

    return install
