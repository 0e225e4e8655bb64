"""Copies between the host and a device, on the caller's current stream.

Page-locked buffers come from PyTorch's caching host allocator. It reuses a buffer, but only once the copies queued on
it have finished. Call these from the thread that owns the device: another thread has another current device and stream.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kt_kernel.ops._tensors import CORE_DTYPES, empty

_PINNING_DEVICES = ("cuda", "xpu")


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised, reused host memory for data that comes from `device` or goes there."""
    pins = device.type in _PINNING_DEVICES
    if not pins and dtype in CORE_DTYPES:
        return empty(shape, dtype)
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=pins)


def to_host(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Waits for the data, which travels as `dtype`. A tensor that is on the host already is returned as it is."""
    if tensor.is_cpu:
        return tensor
    tensor = tensor.detach().to(dtype or tensor.dtype)
    return host_buffer(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Need not wait, so `tensor` must not be written afterwards."""
    if device == tensor.device:
        return tensor
    if device.type not in _PINNING_DEVICES:
        return tensor.to(device)
    if not tensor.is_pinned():
        tensor = host_buffer(tensor.shape, tensor.dtype, device).copy_(tensor)
    return tensor.to(device, non_blocking=True)
