"""A run that trains the experts' own weights: whether it can, and which experts."""

import shutil
from typing import Any

import torch
from transformers import PreTrainedModel

import kt_kernel
from kt_kernel.base._machine import require_memory
from kt_kernel.base._printing import say, size
from kt_kernel.base._ranks import ranks_on_this_host
from kt_kernel.data._store import Examples
from kt_kernel.export._base import Base
from kt_kernel.models._recognition import meta_model
from kt_kernel.models._small_files import load_config
from kt_kernel.models._training import base_modules, resolve_choice
from kt_kernel.train._folder import Run
from kt_kernel.train._lora import choose_targets, count_values
from kt_kernel.train._ranks import count_ranks
from kt_kernel.train._settings import Settings
from kt_kernel.train._sizing import Need, Sizing

_SAMPLE = 32  # examples


def _named_experts(settings: Settings, counts: dict[str, int]) -> dict[str, list[int]]:
    layers: list[Any] = [*(settings.layers or counts)]
    return resolve_choice(counts, dict.fromkeys(layers, settings.experts or None))


def require_fit(name: str, run: Run, dense_dtype: torch.dtype) -> Need:
    """From the config alone. Experts that the data will choose count as one in each layer, until they are known."""
    settings, config = run.settings, load_config(name, run.revision)
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config(decoder=True))]
    if any(found) and settings.weights != "bf16":
        raise ValueError(f"{name} is quantised, and quantised weights cannot be trained: --weights bf16 expands them")
    sizing = Sizing(meta_model(config, trust_remote_code=False), dense_dtype)
    named = _named_experts(settings, {layer: layout.num_experts for layer, layout in sizing.layouts.items()})
    chosen = {layer: 1 if settings.expert_share else len(ids) for layer, ids in named.items()}
    adapters = 0
    if settings.has_adapters:
        base = Base(name, run.revision).model
        adapters = count_values(base, choose_targets(base, settings))
    need = sizing.need(settings.method, chosen, settings.weights, adapters, settings.update_in_backward)

    here = ranks_on_this_host()
    if settings.expert_parallel:
        memory = (need.frozen_experts + need.trained_experts) * here / count_ranks() + need.dense * here
    else:
        memory = need.frozen_experts + (need.trained_experts + need.dense) * here
    require_memory(memory, f"--method {settings.method}", "kt-moe inspect sizes the ways that need less")
    disk, free = need.checkpoint + need.saved_model, shutil.disk_usage(run.folder).free
    if run.digest is None and disk > free:
        raise OSError(f"a checkpoint and the model need {size(disk)}, and {size(free)} is free in {run.folder}")
    return need


def train_chosen_experts(model: PreTrainedModel, run: Run, examples: Examples) -> None:
    """The run keeps the data's choice, which another machine's rounding could tip."""
    settings, counts = run.settings, {name: experts.num_experts for name, experts in base_modules(model).items()}
    chosen = _named_experts(settings, counts)
    if settings.expert_share and run.experts is None:
        batches = (torch.tensor([one["input_ids"]], device=model.device) for one in examples.sample(_SAMPLE))
        busiest = kt_kernel.choose_experts(model, batches, settings.expert_share)
        run.experts = {name: ids for name, ids in busiest.items() if name in chosen}
    kt_kernel.train_experts(model, chosen := run.experts or chosen)
    say("experts", f"{sum(map(len, chosen.values())):,} of {sum(counts.values()):,} are trained")
