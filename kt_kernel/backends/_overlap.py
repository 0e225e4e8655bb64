"""Runs a step's two halves at once: the host's on a background thread, the device's on the caller's."""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar, cast

import torch
from torch.profiler import record_function

T = TypeVar("T")
U = TypeVar("U")


@functools.cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child lacks its parent's thread. Exit waits for the work in flight."""
    return ThreadPoolExecutor(1, thread_name_prefix="kt-moe")


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keeps the caller's inference mode, autocast and checkpointing from the work on a device, and its small graphs."""
    has_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if has_autocast else nullcontext(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
    ):
        yield


class Overlap(Generic[T]):
    """`join` gets the results of `host` and `resident`. With neither `resident` nor `detached`, no thread is used."""

    def __init__(
        self,
        name: str,
        host: Callable[[], Any],
        resident: Callable[[], Any] | None,
        join: Callable[[Any, Any], T],
        device: torch.device,
        detached: bool,
    ) -> None:
        self._host, self._join, self._from_resident = host, join, None
        self._future: Future[Any] | None = None
        if resident is None and not detached:
            return
        in_inference = torch.is_inference_mode_enabled()

        def run_host() -> Any:
            with torch.inference_mode(in_inference), torch.no_grad(), record_function(f"kt_moe::{name}.host"):
                return host()

        self._process = os.getpid()
        self._future = _executor(self._process).submit(run_host)
        if resident is None:
            return
        try:
            with isolated(device), record_function(f"kt_moe::{name}.resident"):
                self._from_resident = resident()
        except BaseException:
            self.wait()  # the host's half may be writing into the caller's tensors
            raise

    def then(self, finish: Callable[..., U]) -> "Overlap[U]":
        """Makes `finish(*result)` this step's result."""
        join = self._join
        following: Any = self
        following._join = lambda *halves: finish(*cast(Any, join(*halves)))
        return following

    def wait(self) -> None:
        """After an interruption, it can be called again."""
        if self._future and self._process == os.getpid():
            self._future.exception()

    def result(self) -> T:
        """Once, and on the thread that owns the device."""
        if self._future is None:
            return self._join(self._host(), None)
        if self._process != os.getpid() and not self._future.done():
            raise RuntimeError("this call was submitted before a fork, and runs only in the parent process")
        from_host = self._future.result()
        with torch.no_grad():
            return self._join(from_host, self._from_resident)
