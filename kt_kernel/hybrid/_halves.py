"""Runs a step's two halves at once: the host's on a background thread, the device's on the caller's."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar, cast

import torch
from torch.profiler import record_function

from kt_kernel._background import Background

T = TypeVar("T")
U = TypeVar("U")


def _without_autocast(device_type: str) -> AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_on else nullcontext()


class Halves(Generic[T]):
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
        self._join, self._from_resident = join, None
        in_inference = torch.is_inference_mode_enabled()

        def run_host() -> Any:
            with torch.inference_mode(in_inference), torch.no_grad(), record_function(f"kt_moe::{name}.host"):
                return host()

        self._background = Background(run_host) if resident or detached else None
        self._from_host = self._background.result if self._background else run_host
        if resident is None:
            return
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                _without_autocast(device.type),
                record_function(f"kt_moe::{name}.resident"),
            ):
                self._from_resident = resident()
        except BaseException:
            self.wait()  # the host's half may be writing into the caller's tensors
            raise

    def then(self, finish: Callable[..., U]) -> "Halves[U]":
        """The same step, with `finish(*result)` as its result."""
        join = self._join
        following: Any = copy.copy(self)
        following._join = lambda *halves: finish(*cast(Any, join(*halves)))
        return following

    def wait(self) -> None:
        """After an interruption, it can be called again."""
        if self._background:
            self._background.wait()

    def result(self) -> T:
        """Once, and on the thread that owns the device."""
        from_host = self._from_host()
        with torch.no_grad():
            return self._join(from_host, self._from_resident)
