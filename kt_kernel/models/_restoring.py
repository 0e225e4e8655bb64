"""Reads a saved checkpoint back into a model with offloaded experts, in place."""

import copy
import os
from typing import Any

import torch
from torch import Tensor

from kt_kernel.checkpoint._open import open_local
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.models._loading import SwapConfig, require_complete
from kt_kernel.models._names import ModelNames
from kt_kernel.models._quiet import bars_on_terminals_only
from kt_kernel.models._saving import skeleton_of, stock_state


@bars_on_terminals_only()
def restore(model: Any, folder: str | os.PathLike[str]) -> None:
    """The trained experts, a matrix at a time, and all that is not a routed expert. `model` may have adapters.

    `load_state_dict` would not do: the checkpoint has the published names, and Trainer passes over them in silence.
    """
    modules, skeleton, stored = offloaded_modules(model), skeleton_of(model), open_local(folder)
    layouts, options = {name: each.layout for name, each in modules.items()}, next(iter(modules.values())).options
    first_of = {each.stacks: name for name, each in reversed(modules.items())}
    owners, names = {name: first_of[each.stacks] for name, each in modules.items()}, ModelNames(skeleton)
    layers, others = stored.experts(names, layouts, owners, options.own_experts)

    # Only transformers knows all of a family's renamings and splits, so it loads a twin that has no experts.
    twin, report = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict=others,
        dtype=model.dtype,
        quantization_config=SwapConfig(layouts, options),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,
    )
    require_complete(report, stored.origin, names, others)
    ours: dict[str, Tensor] = stock_state(model)
    with torch.no_grad():
        for name, tensor in twin.state_dict().items():
            ours[name].copy_(tensor)
    for name, layer in layers.items():
        if trained := modules[name].stacks.trained:
            target: Any = trained
            layer.only(trained.slots).fill(target)
