"""Puts our code around a public function of another library, where that has no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """From now on, `owner.name` calls the decorated function, with what it was before as a first argument."""

    def install(ours: Callable[..., Any]) -> Callable[..., Any]:
        found = inspect.getattr_static(owner, name)
        stock = found.__func__ if isinstance(found, classmethod) else found

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return ours(stock, *args, **kwargs)

        if inspect.ismodule(owner) and inspect.isfunction(stock):
            stock.__qualname__ += ".__wrapped__"  # where pickle now finds it, for whoever still holds it
        setattr(owner, name, classmethod(patched) if isinstance(found, classmethod) else patched)
        return ours

    return install
