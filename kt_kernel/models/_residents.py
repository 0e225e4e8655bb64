"""Which experts stay on the device."""

from torch import nn

from kt_kernel.models._experts import offloaded_modules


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
