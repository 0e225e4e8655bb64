"""The commands' warnings. Those of other libraries speak of calls that we make, which the user cannot change."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SHOWN = ("kt_kernel", "huggingface_hub")  # The Hub's client warns of a full disk, for one.


def _warning_package() -> str:
    """The file that a warning names will not do, since that is often a caller's."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "warnings", "_py_warnings"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""


@contextmanager
def plain_warnings(prefix: str) -> Iterator[None]:
    """Each is one line, without the code that gave it."""

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if _warning_package() in _SHOWN and not issubclass(category, DeprecationWarning | FutureWarning):
            print(f"{prefix}: warning: {' '.join(str(message).split())}", file=sys.stderr, flush=True)

    previous, warnings.showwarning = warnings.showwarning, show
    try:
        yield
    finally:
        warnings.showwarning = previous
