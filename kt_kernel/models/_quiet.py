"""Keeps transformers' own output to what a reader can use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.utils import tqdm
from transformers.utils import logging


class TerminalBar(tqdm):
    """For `snapshot_download`, whose count of files would be drawn without a terminal too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": kwargs.get("disable") or None})


@contextmanager
def bars_on_terminals_only() -> Iterator[None]:
    """In a file, a progress bar leaves every state that it has had."""

    def make(factory: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        kwargs = kwargs | {"disable": kwargs.get("disable") or None}  # With None, tqdm asks the stream.
        return previous(factory, args, kwargs) if previous else factory(*args, **kwargs)

    previous = logging.set_tqdm_hook(make)
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


@contextmanager
def errors_only() -> Iterator[None]:
    """Hides transformers' warnings, unless the user has asked for more than its default."""
    verbosity = logging.get_verbosity()
    if verbosity == logging.WARNING:
        logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
