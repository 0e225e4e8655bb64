"""A run that trains the experts' own weights: what it needs, whether that is there, and which experts it trains."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

import kt_kernel
from kt_kernel.base._printing import say, size
from kt_kernel.base._ranks import count_ranks, ranks_on_this_host
from kt_kernel.data._store import Examples
from kt_kernel.export._base import Base
from kt_kernel.models._options import Options
from kt_kernel.models._recognition import meta_model, offloadable
from kt_kernel.models._small_files import load_config
from kt_kernel.models._training import base_modules, resolve_choice
from kt_kernel.ops._adamw import MOMENT_BYTES
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._memory import require_memory
from kt_kernel.train._folder import Run
from kt_kernel.train._lora import count_values
from kt_kernel.train._settings import Settings

_BF16, _FP32 = 2, 4
_SAMPLE = 32  # examples


@dataclass(frozen=True)
class Need:
    """`trained` counts parameters, and the others bytes."""

    trained: int
    frozen_experts: int
    trained_experts: float  # with their gradients and moments
    dense: float  # likewise, and their adapters
    saved_model: int

    @property
    def memory(self) -> float:
        return self.frozen_experts + self.trained_experts + self.dense

    @property
    def checkpoint(self) -> float:
        return self.saved_model + self.trained * MOMENT_BYTES


class Sizing:
    """From a model on `meta`. Activations come on top."""

    def __init__(self, skeleton: PreTrainedModel, dense_dtype: torch.dtype) -> None:
        self.layouts: dict[str, Layout] = {
            finding.name: layout for finding, layout in offloadable(skeleton) if finding.tied_to is None
        }
        self._total, self._dense_size = skeleton.num_parameters(), dense_dtype.itemsize
        self.dense_parameters = self._total - sum(layout.num_weights for layout in self.layouts.values())

    def need(self, method: str, chosen: Mapping[str, int], weights: str, adapters: int, in_backward: bool) -> Need:
        """`chosen` has the number of trained experts in each layer that has any. The rest are held as `weights`.

        `adapters` counts the values in the adapters of the other layers.
        """

        def to_train(size: int) -> float:
            return size * (1 if in_backward else 2) + MOMENT_BYTES

        experts = frozen = 0
        for name, layout in self.layouts.items():
            experts += (count := chosen.get(name, 0)) * layout.num_weights // layout.num_experts
            frozen += Options(weights).packed_bytes(layout) if count < layout.num_experts else 0
        dense = self.dense_parameters * (to_train(self._dense_size) if method == "full" else self._dense_size)
        return Need(
            trained=experts + adapters + (self.dense_parameters if method == "full" else 0),
            frozen_experts=frozen,
            trained_experts=experts * to_train(_BF16),
            dense=dense + adapters * to_train(_FP32),
            saved_model=self._total * self._dense_size,
        )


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
    adapters = count_values(Base(name, run.revision).model, settings) if settings.has_adapters else 0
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
