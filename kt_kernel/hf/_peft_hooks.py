"""Everything that relies on PEFT's private names. pyproject.toml bounds the versions that it is known to fit."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig
from peft.tuners.lora import layer
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers, check_adapters_to_merge
from peft.utils import transformers_weight_conversion
from torch import Tensor, nn

from kt_kernel.hf._experts import OffloadedExperts, Tuning
from kt_kernel.hf._placement import HostLinear
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import Projection


@dataclass(frozen=True)
class Extras:
    """What an adapter's `LoraConfig` has no field for. For `halves`, see `Targets`."""

    skip_lora: bool = False
    halves: dict[str, Projection] = field(default_factory=dict)


def extras_of(config: LoraConfig) -> Extras:
    return vars(config).get("_kt_moe", Extras())


def attach(config: LoraConfig, extras: Extras) -> None:
    vars(config)["_kt_moe"] = extras
    config._register_custom_module({OffloadedExperts: ParamWrapper})


def all_linear_names(config: LoraConfig, model: nn.Module) -> set[str]:
    expanded: Any = _maybe_include_all_linear_layers(copy.copy(config), model)
    return expanded.target_modules


@contextmanager
def without_conversions() -> Iterator[None]:
    """Our configs and tensors fit the model already. PEFT's conversion would drop targets from a second adapter."""
    with mock.patch.multiple(
        transformers_weight_conversion,
        convert_peft_config_for_transformers=lambda *args, **kwargs: None,
        convert_peft_adapter_state_dict_for_transformers=lambda *, adapter_state_dict, **kwargs: adapter_state_dict,
    ):
        yield


def stacked_views(layout: Layout, lora_a: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
    """PEFT's `[E * r, in]` and `[out, r * E]` as `[E, r, in]` and `[E, out, r]`. For Llama-4 it swaps in and out."""
    a = lora_a.unflatten(0, (layout.num_experts, -1))
    b = lora_b.unflatten(1, (-1, layout.num_experts)).permute(2, 0, 1)
    return (b.mT, a.mT) if layout.scales_input else (a, b)


def peft_tensors(layout: Layout, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `stacked_views`."""
    if layout.scales_input:
        a, b = b.mT, a.mT
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def _without_dropout(config: LoraConfig) -> LoraConfig:
    config = copy.copy(config)
    config.lora_dropout = 0.0
    return config


class ParamWrapper(layer.ParamWrapper):
    """Hands its adapter's factors down to the experts, where PEFT's class of this name would form `W + BA`.

    PEFT compares class names, so this one cannot have another.
    """

    def __init__(self, base_layer: Any, adapter_name: str, config: LoraConfig, **kwargs: Any) -> None:
        super().__init__(base_layer, adapter_name, config=_without_dropout(config), **kwargs)
        self._set_dropout(adapter_name, config)

    @property
    def experts(self) -> Any:
        return self.get_base_layer()

    def get_param(self) -> Tensor:
        """PEFT wants the shape, the dtype and the device for the adapter."""
        experts, name = self.experts, self.parameter_name
        return getattr(experts, name).new_empty((), device="cpu").expand(experts.layout.shapes[name])

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: LoraConfig, **kwargs: Any) -> None:
        extras = extras_of(config)
        self.experts.has_our_wrapper = True
        try:
            super().update_layer(adapter_name, r, lora_alpha, _without_dropout(config), **kwargs)
        finally:
            self.experts.has_our_wrapper = False
        self.lora_A[adapter_name].__class__ = self.lora_B[adapter_name].__class__ = HostLinear
        self._set_dropout(adapter_name, config)
        frozen = ("lora_A", "lora_B") if extras.skip_lora else ()
        self.frozen_peft_weight_names: dict[str, Any] = self.frozen_peft_weight_names | {adapter_name: frozen}
        self._freeze_non_trainable_peft_weights()
        self.halves: dict[str, Projection | None] = vars(self).get("halves", {})
        self.halves[adapter_name] = half = extras.halves.get(self.kwargs["target_name"])
        for projection, rows in self.experts.layout.parts(self.parameter_name).items():
            if half not in (None, projection):
                self.lora(adapter_name).b.detach()[:, rows] = 0

    def _set_dropout(self, adapter_name: str, config: LoraConfig) -> None:
        """Never called: the kernels draw the mask. As a module it obeys `eval()` and TRL's `disable_dropout`."""
        self.lora_dropout[adapter_name] = nn.Dropout(config.lora_dropout)

    def lora(self, adapter_name: str) -> Lora:
        weights: Any = self.lora_A[adapter_name].weight, self.lora_B[adapter_name].weight
        return Lora(*stacked_views(self.experts.layout, *weights), self.scaling[adapter_name])

    def _agreed(self, what: str, values: list[Any]) -> Any:
        if any(value != values[0] for value in values):
            raise ValueError(f"adapters that are active together must agree on {what}: {self.active_adapters}")
        return values[0]

    def _tune(self, tuning: Tuning, names: list[str]) -> Tuning:
        lora, *others = loras = [self.lora(name) for name in names]
        if others:
            a, b = torch.cat([one.a for one in loras], 1), torch.cat([one.b * one.scale for one in loras], 2)
            lora = Lora(a, b, 1.0)
        layout = self.experts.layout
        slot = self.parameter_name.removesuffix("_proj")
        if (half := self._agreed("the projections they adapt", [self.halves[name] for name in names])) is not None:
            slot, lora = half, replace(lora, b=lora.b[:, layout.parts(self.parameter_name)[half]])
        dropouts = [self.lora_dropout[name] for name in names]
        skips = self._agreed("skip_lora", [bool(self.frozen_peft_weight_names[name]) for name in names])
        return Tuning(
            replace(tuning.adapters or Adapters(), interleaved=layout.interleaved, **{slot: lora}),
            self._agreed("lora_dropout", [dropout.p if dropout.training else 0.0 for dropout in dropouts]),
            "skip" if skips else "exact",
        )

    def forward(self, x: Tensor, *args: Any, tuning: Tuning | None = None, **kwargs: Any) -> Tensor:
        if kwargs.pop("adapter_names", None) is not None:
            raise ValueError("adapter_names, a different adapter for each sample, is not supported on routed experts")
        if self.disable_adapters:
            if self.merged:
                self.unmerge()
        elif not self.merged and (names := [name for name in self.active_adapters if name in self.lora_A]):
            tuning = self._tune(tuning or Tuning(), names)
        return self.base_layer(x, *args, tuning=tuning, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in check_adapters_to_merge(self, adapter_names):
            if name not in self.lora_A:
                continue
            lora = self.lora(name)
            if safe_merge and not all(w.isfinite().all() for *_, w in self.experts.merged(self.parameter_name, lora)):
                raise ValueError(f"merging the adapter {name!r} would make {self.kwargs['target_name']} non-finite")
            self.experts.merge(self.parameter_name, lora)
            self.merged_adapters.append(name)

    def unmerge(self) -> None:
        if not self.merged:
            warnings.warn("Already unmerged. Nothing to do.", stacklevel=2)
        while self.merged_adapters:
            if (name := self.merged_adapters.pop()) in self.lora_A:
                lora = self.lora(name)
                self.experts.merge(self.parameter_name, replace(lora, scale=-lora.scale))
