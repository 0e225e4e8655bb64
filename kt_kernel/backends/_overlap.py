"""Runs a step's two halves at once: the host's on a background thread, the device's on the caller's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar, cast

import torch
from torch.profiler import record_function

from kt_kernel.backends._background import Background

T = TypeVar("T")
U = TypeVar("U")


def _without_autocast(device_type: str) -> AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_on else nullcontext()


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
        self._join, self._from_resident = join, None
        self._background: Background[Any] | None = None
        self._host = host
        if resident is None and not detached:
            return
        in_inference = torch.is_inference_mode_enabled()

        def run_host() -> Any:
            with torch.inference_mode(in_inference), torch.no_grad(), record_function(f"kt_moe::{name}.host"):
                return host()

        self._background = Background(run_host)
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

    def then(self, finish: Callable[..., U]) -> "Overlap[U]":
        """Makes `finish(*result)` this step's result."""
        join = self._join
        following: Any = self
        following._join = lambda *halves: finish(*cast(Any, join(*halves)))
        return following

    def wait(self) -> None:
        """After an interruption, it can be called again."""
        if self._background:
            self._background.wait()

    def result(self) -> T:
        """Once, and on the thread that owns the device."""
        if self._background is None:
            return self._join(self._host(), None)
        from_host = self._background.result()
        with torch.no_grad():
            return self._join(from_host, self._from_resident)
