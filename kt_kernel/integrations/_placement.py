"""What stays on the host when a model moves to a device, and which experts go with it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from kt_kernel.base._patching import around
from kt_kernel.base._private import HostModule, hide_from_ddp
from kt_kernel.integrations._clipping import is_own
from kt_kernel.integrations._ddp import GradientSync
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.weights._packed_tensor import PackedStack
from kt_kernel.weights._read_only import ReadOnly
from kt_kernel.weights._unfreezing import waiting_stacks


def _host_parameters(model: nn.Module) -> list[Any]:
    """The experts' adapters, and their own weights where those are ordinary parameters."""
    parts = (part for part in model.modules() if isinstance(part, HostModule))
    found = {id(parameter): parameter for part in parts for parameter in part.parameters(recurse=False)}
    return [parameter for parameter in found.values() if not isinstance(parameter, PackedStack)]


def _shared_host_parameters(model: nn.Module) -> list[Any]:
    return [parameter for parameter in _host_parameters(model) if not is_own(parameter)]


def _is_spread(model: nn.Module) -> bool:
    return any(len(experts.own) < experts.num_experts for experts in offloaded_modules(model).values())


def sync_if_spread(model: nn.Module) -> None:
    """Expert parallel averages the adapters' gradients even without DDP. Others get no hook, which `compile` minds."""
    if _is_spread(model) and "_kt_moe_sync" not in vars(model):
        vars(model)["_kt_moe_sync"] = GradientSync(model, _shared_host_parameters)


@around(DistributedDataParallel, "__init__")
def _wrap_in_ddp(stock: Callable[..., None], ddp: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """DDP would unpack every stack to broadcast it, and refuses adapters on the host beside layers on a device."""
    if not offloaded_modules(module):
        return stock(ddp, module, *args, **kwargs)
    on_host = set(map(id, _host_parameters(module)))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    hidden = {name for name, value in parameters.items() if id(value) in on_host or isinstance(value, ReadOnly)}
    hide_from_ddp(module, list(hidden))
    others = [value for name, value in parameters.items() if name not in hidden]
    # DDP refuses a model that leaves it nothing to train. While it looks, its smallest parameter passes for that.
    needs_decoy = (on_host or waiting_stacks(parameters.values())) and not any(one.requires_grad for one in others)
    decoy = min(others, key=torch.numel) if needs_decoy else None
    if decoy is not None:
        decoy.requires_grad_(True)
    try:
        stock(ddp, module, *args, **kwargs)
    finally:
        if decoy is not None:
            decoy.requires_grad_(False)
    if _is_spread(module) and ddp.process_group.size() != dist.get_world_size():
        raise RuntimeError("expert_parallel spreads the experts over all ranks, so DDP must span them all too")
    GradientSync(ddp, _shared_host_parameters)


def choose_gpu_experts(model: nn.Module) -> dict[str, list[int]]:
    """Makes each layer's resident experts those that got the most tokens since loading, or since the last choice.

    Their number stays `gpu_experts`. Call it between steps. Returns them by module, the busiest first.
    """
    layers = {name: experts.layer for name, experts in offloaded_modules(model).items()}
    if not any(layer.residents for layer in layers.values()):
        raise ValueError("this model has no resident experts: load it with gpu_experts=N")
    if not any(layer.routed.any() for layer in layers.values()):
        raise ValueError("no tokens have been routed since loading or since the last choice: run some batches first")
    for layer in layers.values():
        if layer.routed.any():
            layer.keep_resident(layer.hottest())
    return {name: list(layer.resident_ids) for name, layer in layers.items()}
