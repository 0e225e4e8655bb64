"""Calls that run while the caller goes on."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


@functools.cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child lacks its parent's thread. Exit waits for the work in flight."""
    return ThreadPoolExecutor(1, thread_name_prefix="kt-moe")


class Background(Generic[T]):
    """Calls run one at a time, in the order of submission."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._process = os.getpid()
        self._future = _executor(self._process).submit(call)

    def _is_orphan(self) -> bool:
        return self._process != os.getpid() and not self._future.done()

    def wait(self) -> None:
        """After an interruption, it can be called again."""
        if not self._is_orphan():
            self._future.exception()

    def result(self) -> T:
        if self._is_orphan():
            raise RuntimeError("this call was submitted before a fork, and runs only in the parent process")
        return self._future.result()
