"""Which experts of a model run on the device."""

from typing import Any

from torch import nn

from kt_kernel.backends._layer import HybridLayer
from kt_kernel.backends._split import Planner, Split
from kt_kernel.models._experts import offloaded_modules


def _layers(model: nn.Module) -> dict[str, HybridLayer]:
    return {name: experts.layer for name, experts in offloaded_modules(model).items()}


def plan_automatically(model: nn.Module) -> None:
    planner = Planner(len(layers := set(_layers(model).values())))
    for layer in layers:
        layer.planner = planner


def choose_gpu_experts(model: nn.Module) -> dict[str, list[int]]:
    """Gives the GPU each layer's experts that got the most tokens since loading, or since the last choice.

    Their number stays `gpu_experts`, unless that is "auto". Call it between steps. Returns them by module, the
    busiest first.
    """
    layers = _layers(model)
    if not any(layer.uses_device for layer in layers.values()):
        raise ValueError('this model has no experts on the GPU: load it with gpu_experts=N or gpu_experts="auto"')
    if not any(layer.routed.any() for layer in layers.values()):
        raise ValueError("no tokens have been routed since loading or since the last choice: run some batches first")
    for layer in layers.values():
        if layer.routed.any():
            layer.choose()
    return {name: [*split["resident"], *split["streamed"]] for name, split in splits_of(model).items()}


def splits_of(model: nn.Module) -> dict[str, dict[str, Any]]:
    """By module, as JSON values."""
    return {name: (layer.split or Split())._asdict() for name, layer in _layers(model).items()}


def use_splits(model: nn.Module, splits: dict[str, dict[str, Any]]) -> None:
    for name, layer in _layers(model).items():
        layer.use(Split(**splits[name]))
