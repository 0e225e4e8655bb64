"""What stays on the host when a model moves to a device, and which experts go with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kt_kernel.distributed._gradients import GradientSync
from kt_kernel.hf._experts import offloaded_modules


class HostLinear(nn.Linear):
    """An expert adapter's factor. `to`, `cuda` and `half` change its dtype but never its device."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def stay(tensor: Tensor) -> Tensor:
            moved = fn(tensor.new_empty(0))
            if moved.is_cpu:
                return fn(tensor)
            return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor.to(moved.dtype)

        return super()._apply(stay, recurse)


def _host_parameters(model: nn.Module) -> dict[str, Any]:
    return {f"{name}.weight": part.weight for name, part in model.named_modules() if isinstance(part, HostLinear)}


def sync_gradients(model: nn.Module, under_ddp: bool = False) -> None:
    """Only a parallel model gets the hooks, since `torch.compile` must leave its graph for them."""
    spread = any(len(experts.own) < experts.num_experts for experts in offloaded_modules(model).values())
    if (spread or under_ddp) and "_kt_moe_sync" not in vars(model):
        vars(model)["_kt_moe_sync"] = GradientSync(model, lambda own: list(_host_parameters(own).values()), spread)


def hide_from_ddp(model: nn.Module, also: Any) -> list[str]:
    """The names that DDP is to ignore. It asks for them as it wraps the model, which is our cue to take them over."""
    hidden = _host_parameters(model)
    if not torch.distributed.is_initialized():
        return [*hidden, *also]
    sync_gradients(model, under_ddp=True)
    if not any(parameter.requires_grad for name, parameter in model.named_parameters() if name not in hidden):
        # DDP refuses a model that leaves it nothing to train. Until the first forward, an empty placeholder passes.
        placeholder = next(iter(offloaded_modules(model).values())).get_parameter("down_proj").requires_grad_()

        def freeze(*_: Any) -> None:
            placeholder.requires_grad_(False)
            hook.remove()

        hook = model.register_forward_pre_hook(freeze)
    return [*hidden, *also]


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
