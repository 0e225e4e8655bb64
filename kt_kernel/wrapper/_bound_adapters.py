"""The tensors that `KTMoEWrapper.init_lora_weights` is given."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kt_kernel import _core
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._tensors import as_core_float

LORA_NAMES = tuple(f"{projection}_lora_{factor}" for projection in ("gate", "up", "down") for factor in "ab")


@dataclass(frozen=True)
class BoundAdapters:
    """References, never copies: every call reads the caller's current values."""

    adapters: Adapters
    tensors: Sequence[torch.Tensor | None]  # in the order of LORA_NAMES
    gradient_buffers: Sequence[torch.Tensor | None] | None


def _check(name: str, tensor: torch.Tensor, shape: Sequence[int], reason: str) -> None:
    as_core_float(name, tensor)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}{reason}, not {list(tensor.shape)}")


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Strided views may interleave without touching, so for those only a common start counts."""
    first, second = sorted((one, other), key=torch.Tensor.data_ptr)
    return second.data_ptr() - first.data_ptr() < (first.nbytes if first.is_contiguous() else 1)


def bind_adapters(
    tensors: Sequence[torch.Tensor | None],
    buffers: Sequence[torch.Tensor | None],
    sizes: tuple[int, int, int],
    rank: int | None,
    alpha: float,
) -> BoundAdapters:
    """`sizes` are (experts, hidden, intermediate). Without `rank`, each projection has that of its A."""
    experts, hidden, intermediate = sizes
    loras: list[Lora | None] = []
    for i, (out, in_) in enumerate([(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]):
        (a_name, b_name), (a, b) = LORA_NAMES[2 * i : 2 * i + 2], tensors[2 * i : 2 * i + 2]
        if a is None and b is None:
            loras.append(None)
            continue
        if a is None or b is None:
            raise ValueError(f"{a_name} and {b_name} must be given together")
        if as_core_float(a_name, a).dim() != 3:
            raise ValueError(f"{a_name} must be [experts, rank, in], not {list(a.shape)}")
        own_rank = rank or a.shape[1]
        if not 1 <= own_rank <= _core.MAX_RANK:
            raise ValueError(f"the rank of {a_name} must be from 1 to {_core.MAX_RANK}, not {own_rank}")
        _check(a_name, a, (experts, own_rank, in_), f" for lora_rank={own_rank}")
        _check(b_name, b, (experts, out, own_rank), f" for lora_rank={own_rank}")
        loras.append(Lora(a, b, float(alpha) / own_rank))

    has_buffers = any(buffer is not None for buffer in buffers)
    for name, tensor, buffer in zip(LORA_NAMES, tensors, buffers, strict=True):
        if has_buffers and (tensor is None) != (buffer is None):
            raise ValueError(f"{name} and grad_{name} must be given together: pass a buffer for every adapter, or none")
        if tensor is not None and buffer is not None:
            _check(f"grad_{name}", buffer, tensor.shape, f" like {name}")
    given = [tensor for tensor in (*tensors, *buffers) if tensor is not None]
    for name, buffer in zip(LORA_NAMES, buffers, strict=True):
        if buffer is not None and sum(_overlap(buffer, tensor) for tensor in given) > 1:
            raise ValueError(f"grad_{name} shares its memory with another argument, which backward would overwrite")
    return BoundAdapters(Adapters(loras[0], loras[1], loras[2]), tensors, tuple(buffers) if has_buffers else None)
