"""The norm by which gradients are clipped.

It differs from PyTorch's for large tensors on the host, and where the ranks have trained experts of their own.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import vector_norm

from kt_kernel.base._ranks import host_group
from kt_kernel.integrations._patches import Stock
from kt_kernel.models._training import own_parameters
from kt_kernel.ops._memory import in_memory_order

_LARGE = 1 << 18
_ROW = 1 << 12
_WIDENED_AT_ONCE = 1 << 22


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_floating_point()


def _norm(tensor: Tensor, order: float) -> Tensor:
    """In FP32 or wider.

    PyTorch sums a whole tensor on one thread and in FP32, where a large sum drops the small terms. It shares short rows
    among all its threads.
    """
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    if tensor.numel() < _LARGE:
        return vector_norm(tensor, order, dtype=dtype)
    flat = in_memory_order(tensor).reshape(-1)
    whole, rest = flat.tensor_split([len(flat) // _ROW * _ROW])
    blocks = [whole] if tensor.dtype == dtype else whole.split(_WIDENED_AT_ONCE)
    rows = [block.view(-1, _ROW) for block in blocks] + [rest[None]] * bool(len(rest))
    norms = torch.cat([vector_norm(block, order, 1, dtype=dtype) for block in rows])
    return vector_norm(norms, order, dtype=torch.float64).to(dtype)


def total_norm(stock: Stock, tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Tensor:
    """`clip_grad_norm_` comes here too. With a norm each, ranks would scale the shared gradients apart."""
    tensors, order = [tensors] if isinstance(tensors, Tensor) else list(tensors), float(norm_type)
    if torch.compiler.is_compiling() and not own_parameters:
        return stock(tensors, order, *args, **kwargs)
    own = {id(parameter.grad) for parameter in own_parameters.values()}
    mine, shared = ([one for one in tensors if (id(one) in own) == side] for side in (True, False))
    if not mine and not (order > 0 and any(_is_plain(one) and one.numel() >= _LARGE for one in tensors)):
        return stock(tensors, order, *args, **kwargs)

    def norms(some: list[Tensor]) -> list[Tensor]:
        return [_norm(one, order) if _is_plain(one) else one for one in some if one.numel()]

    others = [torch.empty((), dtype=torch.float32, device="cpu") for _ in range(dist.get_world_size() if mine else 0)]
    if mine:
        dist.all_gather(others, stock(norms(mine), order).cpu().float(), group=host_group())
    return stock([*norms(shared), *others], order, *args, **kwargs)
