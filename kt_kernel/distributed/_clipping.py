"""Clipping by the norm of all ranks' gradients, where each has trained experts of its own."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kt_kernel.base._patching import around
from kt_kernel.distributed._ranks import host_group

Stock = Callable[..., Tensor]

_own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def is_own(parameter: Tensor) -> bool:
    """Whether other ranks have other values in its place."""
    return id(parameter) in _own


def mark_as_own(parameter: Tensor) -> None:
    _own[id(parameter)] = parameter
    _join_norms()


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@functools.cache
def _join_norms() -> None:
    """With a norm each, the ranks would scale the shared gradients differently, and drift apart."""
    utils: Any = torch.nn.utils

    @around(utils, "get_total_norm")
    def total_norm(stock: Stock, tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Tensor:
        tensors, own = _listed(tensors), {id(parameter.grad) for parameter in _own.values()}
        if not any(id(tensor) in own for tensor in tensors):
            return stock(tensors, norm_type, *args, **kwargs)
        mine, shared = (
            stock([one for one in tensors if one.numel() and (id(one) in own) == side], norm_type).cpu().float()
            for side in (True, False)
        )
        norms = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
        dist.all_gather(norms, mine, group=host_group())
        return stock([shared, *norms], norm_type, *args, **kwargs)

    @around(utils, "clip_grad_norm_")
    def clip(stock: Stock, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Tensor:
        if not any(map(is_own, parameters := _listed(parameters))):
            return stock(parameters, max_norm, *args, **kwargs)
        total = utils.get_total_norm([one.grad for one in parameters if one.grad is not None], *args, **kwargs)
        utils.clip_grads_with_norm_(parameters, max_norm, total)
        return total
