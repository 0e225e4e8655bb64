"""Memory that lasts for a whole run, and the refusal when there is too little."""

import ctypes
import gc
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor

from kt_kernel import _core

_HUGE_PAGE = 2 << 20
_Result = TypeVar("_Result")

# Each frees some memory whose contents can be read again, or returns False.
reclaimers: list[Callable[[], bool]] = []


def _reclaim() -> bool:
    return any(reclaimer() for reclaimer in reclaimers)


def with_room(allocate: Callable[..., _Result], *arguments: object) -> _Result:
    """The core refuses what does not fit. Frozen weights then make room."""
    while True:
        try:
            return allocate(*arguments)
        except MemoryError:
            if not _reclaim():
                raise


def shortage(what: str, needed: float, available: float) -> str:
    return f"{what} needs {needed / 1e9:.3g} GB of memory, and {available / 1e9:.3g} GB is available"


def free_dropped_models() -> None:
    """Such a model sits in reference cycles, and its steps have left their buffers for reuse."""
    gc.collect()
    _core.release_recycled_memory()


def require_memory(needed: float, what: str, advice: str = "") -> None:
    if needed <= _core.available_memory():
        return
    free_dropped_models()
    while needed > (available := _core.available_memory()):
        if _reclaim():
            continue
        cause = shortage(what, needed, available)
        raise MemoryError(f"{cause}: {advice}" if advice else cause)


def lasting_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On the host, and on huge pages, which PyTorch does not ask for. Every step streams all of it."""
    with torch.inference_mode(False):
        if (size := math.prod(shape) * dtype.itemsize) < _HUGE_PAGE:
            return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=dtype).view(tuple(shape)).detach()


def interleaved_bytes(runtime: _core.Runtime, size: int) -> Tensor:
    """Zeros that all of the threads will read. Their huge pages go to each of the threads' NUMA nodes in turn."""
    with torch.inference_mode(False):
        return torch.frombuffer(runtime.allocate(size), dtype=torch.uint8, count=size)


def interleave(runtime: _core.Runtime, parameter: Tensor) -> None:
    """Moves a plain parameter to such memory. Otherwise it stays on the node of the thread that loaded it."""
    is_plain = type(parameter) is torch.nn.Parameter and parameter.is_cpu and parameter.is_contiguous()
    if len(runtime.nodes) > 1 and is_plain and parameter.nbytes > _HUGE_PAGE:
        with torch.inference_mode(False), torch.no_grad():
            place = interleaved_bytes(runtime, parameter.nbytes).view(parameter.dtype).view(parameter.shape)
            parameter.data = place.copy_(parameter)
        return_freed_memory()  # Nothing would fill the hole that it has left in glibc's heap.


def in_memory_order(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """A view with the dimensions sorted by the strides of `like`, by default its own: contiguous, if it is dense."""
    like = tensor if like is None else like
    if like.is_contiguous():
        return tensor.detach()
    return tensor.detach().permute(sorted(range(like.dim()), key=like.stride().__getitem__, reverse=True))


def keep_freed_memory() -> None:
    """Lets PyTorch's next tensors have the pages of its last ones, which glibc would hand back and fault in again."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # the most that it allows


def return_freed_memory() -> None:
    """Gives the system the pages that the core and glibc keep for the next step."""
    _core.release_recycled_memory()
    ctypes.CDLL(None).malloc_trim(0)


def tensors_in(value: object) -> Iterator[Tensor]:
    """Those within a module's inputs or outputs, however they are nested."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
