"""The device as one more level of the weight store: packed bytes stay there, or pass through two slots.

A thread of ours copies the bytes into two pinned buffers in turn, and sends each on a stream of its own. Events order
that stream and the caller's. The caller waits only if the last copy of its layer has not been queued yet.
"""

import copy
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kt_kernel.backends._transfer import host_buffer
from kt_kernel.ops._store import PackedWeights

_STAGING_BYTES = 32 << 20


@dataclass
class _Slot:
    memory: Tensor
    released: Any  # an event, after which the caller's stream no longer touches the memory
    contents: object = None
    filled: Any = None  # a future of the contents as rows, and of an event after which they are there


class _Uploader:
    """There is one for each device and kind of weights, so that small layers do not displace the next experts."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.api = device, torch.get_device_module(device)
        self.lock = threading.Lock()
        self._order: weakref.WeakKeyDictionary[Upload, None] = weakref.WeakKeyDictionary()
        self._slots: list[_Slot] = []  # the latest last
        self._stream = self.api.Stream(device)
        self._staging = [(torch.empty(0, device="cpu"), self.api.Event()) for _ in range(2)]
        self.thread = ThreadPoolExecutor(1, "kt-moe-upload", self.api.set_device, (device,))

    def mark(self) -> Any:
        (event := self.api.Event()).record(self.api.current_stream(self.device))
        return event

    def fill(self, slots: list[_Slot], most: int, upload: "Upload") -> _Slot:
        """Starts the copy into the oldest of `most` slots, unless one of them has the bytes already."""
        contents = weakref.ref(upload), int(upload.packed.handle)
        slots.sort(key=lambda slot: slot.contents == contents)
        if not slots or slots[-1].contents != contents:
            count, size = len(upload.experts), len(upload.experts) * upload.packed.expert_bytes
            slot = slots.pop(0) if len(slots) == most else None
            if slot is None or len(slot.memory) < size:
                del slot  # Its memory goes before the larger one comes.
                with torch.inference_mode(False):
                    slot = _Slot(torch.empty(size, dtype=torch.uint8, device=self.device), self.mark())
                if not slot.memory.is_cpu:
                    slot.memory.record_stream(self._stream)  # It may be freed while a copy is under way.
            task = copy.copy(upload.packed), upload.experts, slot.memory[:size].view(count, -1), slot.released
            slot.contents, slot.filled = contents, self.thread.submit(self._send, *task)
            slots.append(slot)
        return slots[-1]

    def fill_ahead(self, upload: "Upload", direction: int) -> _Slot:
        """Fills a slot with `upload`, and the other with its neighbour in the order of first use."""
        self._order[upload] = None
        order = [one for one in self._order if one.uploader is self]
        slot, place = self.fill(self._slots, 2, upload), order.index(upload) + direction
        if 0 <= place < len(order):
            self.fill(self._slots, 2, order[place])
        return slot

    def _send(self, packed: PackedWeights, experts: Sequence[int], target: Tensor, released: Any) -> Any:
        step = max(1, _STAGING_BYTES // target.shape[1])
        released.wait(self._stream)
        for first in range(0, len(experts), step):
            rows, (buffer, sent) = target[first : first + step], self._staging[0]
            sent.synchronize()
            if len(buffer) < rows.numel():
                buffer = host_buffer([rows.numel()], torch.uint8, self.device)
            packed.read_packed(experts[first : first + step], staged := buffer[: rows.numel()].view(rows.shape))
            with self.api.stream(self._stream):
                rows.copy_(staged, non_blocking=True)
            (sent := self.api.Event()).record(self._stream)
            self._staging = [self._staging[1], (buffer, sent)]
        return target, sent


_uploaders: weakref.WeakValueDictionary[tuple[Any, ...], _Uploader] = weakref.WeakValueDictionary()


class Upload:
    """The packed bytes of some of a layer's experts, or of a linear layer. They follow the weights as those change."""

    def __init__(self, packed: PackedWeights, experts: Sequence[int], stays: bool) -> None:
        self.packed, self.experts, self.stays = packed, experts, stays
        self.uploader: _Uploader | None = None
        self._own_slot: list[_Slot] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Upload, (self.packed, self.experts, self.stays)

    @contextmanager
    def on(self, device: torch.device, direction: int) -> Iterator[Tensor]:
        """A row for each expert. Meanwhile the next layer's are sent, or with `direction` -1 the previous layer's."""
        if (uploader := self.uploader) is None or uploader.device != device:
            key = os.getpid(), device, type(self.packed)
            uploader = self.uploader = _uploaders.get(key) or _uploaders.setdefault(key, _Uploader(device))
            self._own_slot = []
        with nullcontext() if self.stays else uploader.lock:
            slot = uploader.fill(self._own_slot, 1, self) if self.stays else uploader.fill_ahead(self, direction)
            rows, sent = slot.filled.result()
            sent.wait(uploader.api.current_stream(device))
            try:
                yield rows
            finally:
                slot.released = uploader.mark()
