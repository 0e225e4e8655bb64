"""Tells the user of an unchanged program what we took over, and what it trains."""

import sys

from torch import nn

from kt_kernel import _core
from kt_kernel.adapters._lora_layer import ParamWrapper
from kt_kernel.base._ranks import rank_and_world_size
from kt_kernel.models._experts import offloaded_modules


def announce(model: nn.Module, training: str) -> None:
    modules = list(offloaded_modules(model).values())
    if not modules[0].options.announces or rank_and_world_size()[0]:
        return
    size = sum(packed.nbytes for packed in {experts.packed for experts in modules})
    taken = f"{len(modules)} layers of {modules[0].num_experts} experts"
    how = f"{modules[0].packed.weight_format.name}, {size / 1e9:.3g} GB, {_core.isa()}"
    print(f"kt-moe runs {taken} ({how}); {training}", file=sys.stderr, flush=True)


def announce_adapter(model: nn.Module, adapter_name: str) -> None:
    counts = [0, 0]
    for name, parameter in model.named_parameters():
        module, is_lora, rest = name.partition(".lora_")
        if is_lora and adapter_name in rest.split("."):
            counts[isinstance(model.get_submodule(module), ParamWrapper)] += parameter.numel()
    announce(model, f"LoRA {adapter_name!r} has {counts[True]:,} values on them and {counts[False]:,} on other layers")
