"""What the commands need to know about this machine."""

import platform
from pathlib import Path

import torch

from kt_kernel import _core
from kt_kernel.base._printing import size

_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def read_system_file(path: str) -> str:
    """Empty where the system has no such file."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _cpu_field(*names: str) -> str:
    lines = (line.partition(":") for line in read_system_file("/proc/cpuinfo").splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() in names), "")


def cpu_name() -> str:
    return _cpu_field("model name") or platform.machine()


def cpu_flags() -> set[str]:
    return set(_cpu_field("flags", "Features").split())


def choose_dtype(name: str, has_dense_kernels: bool = True) -> tuple[torch.dtype, str]:
    """The dense layers' dtype, and a phrase that gives the reason. The portable tier is slower than PyTorch's FP32."""
    if name != "auto":
        return getattr(torch, name), f"{name}, as asked"
    if has_dense_kernels and _core.isa() != "portable":
        return torch.bfloat16, "bfloat16, on kt-moe's kernels"
    if cpu_flags() & _BF16_FLAGS:
        return torch.bfloat16, "bfloat16, as this CPU has BF16 instructions"
    return torch.float32, "float32, as PyTorch's BF16 is far slower on a CPU without BF16 instructions"


def count_threads_and_pools(threads: int | None = None, pools: int | None = None) -> tuple[int, int]:
    """What the runtime makes of a request; zero and None ask for its default."""
    planned = _core.describe_machine(threads or 0, pools or 0)["pools"]
    return sum(pool["threads"] for pool in planned), len(planned)


def require_memory(need: float, purpose: str, advice: str) -> None:
    if need > (supply := _core.available_memory()):
        raise MemoryError(f"{purpose} needs about {size(need)}, and {size(supply)} is free: {advice}")
