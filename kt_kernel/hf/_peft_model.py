"""`get_peft_model` and `load_adapter`: PEFT's own models, with stricter loading and atomic saving."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any

import peft
from peft import LoraConfig, PeftModel
from torch import nn

from kt_kernel.base._files import staged_folder
from kt_kernel.hf._adapter_files import ADAPTER_FILES, SavedAdapter, finish_save
from kt_kernel.hf._experts import offloaded_modules
from kt_kernel.hf._peft_hooks import Extras, without_conversions
from kt_kernel.hf._placement import hide_from_ddp, sync_gradients
from kt_kernel.hf._targets import as_config, resolve


class _Overrides(PeftModel):
    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        return hide_from_ddp(self, also=vars(self).get("_ignored_by_ddp", ()))

    @_ddp_params_and_buffers_to_ignore.setter
    def _ddp_params_and_buffers_to_ignore(self, names: list[str]) -> None:
        vars(self)["_ignored_by_ddp"] = names

    def add_adapter(self, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> None:
        config = _translate(self.get_base_model(), peft_config)
        target_modules = config.target_modules
        with without_conversions():
            super().add_adapter(adapter_name, config, *args, **kwargs)
        config.target_modules = target_modules

    def load_adapter(  # type: ignore[override]
        self,
        model_id: str | os.PathLike[str],
        adapter_name: str,
        is_trainable: bool = False,
        torch_device: str | None = None,
        autocast_adapter_dtype: bool = True,
        **hub_options: Any,
    ) -> Any:
        """Reads every layout that `kt_kernel.load_adapter` does. The tensors reach their device from the host."""
        saved = SavedAdapter(self.get_base_model(), model_id, is_trainable, hub_options)
        is_new = adapter_name not in self.peft_config
        if is_new:
            self.add_adapter(adapter_name, saved.config, autocast_adapter_dtype=autocast_adapter_dtype)
        try:
            result = saved.load_into(self, adapter_name)
        except ValueError:
            if is_new:
                self.delete_adapter(adapter_name)
            raise
        if is_new and is_trainable:
            self.set_requires_grad(adapter_name)
        if not is_trainable:
            self.eval()
        return result

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("is_main_process", True):
            return super().save_pretrained(save_directory, *args, **kwargs)
        with staged_folder(save_directory, ADAPTER_FILES) as stage:
            if (card := Path(save_directory, "README.md")).is_file():
                shutil.copy(card, stage)  # PEFT updates it
            super().save_pretrained(str(stage), *args, **kwargs)
            for name, config in self.peft_config.items():
                finish_save(stage if name == "default" else stage / name, config)


@functools.cache
def _with_overrides(stock_class: type) -> type:
    return type(stock_class.__name__, (_Overrides, stock_class), {"__module__": __name__})


def _translate(model: nn.Module, config: LoraConfig, extras: Extras | None = None) -> LoraConfig:
    if not isinstance(config, LoraConfig) or config.peft_type != peft.PeftType.LORA:
        raise TypeError(f"offloaded experts take a peft.LoraConfig, not {type(config).__name__}")
    return as_config(model, config, resolve(model, config), extras)


def _require_plain_offloaded(model: nn.Module, instead: str) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError(f"this model has adapters already; to add another, call {instead}")
    if not offloaded_modules(model):
        raise ValueError("this model has no offloaded experts: use kt_kernel.from_pretrained or offload_experts first")


def _wrap(model: Any, config: LoraConfig) -> PeftModel:
    # PEFT shortens a long list to names such as "gate_proj", which would mean more when the file is loaded.
    target_modules = config.target_modules
    config.base_model_name_or_path = None
    with without_conversions():
        wrapped: Any = peft.get_peft_model(model, config)
    config.target_modules = target_modules
    wrapped.__class__ = _with_overrides(wrapped.__class__)
    sync_gradients(wrapped)
    return wrapped


def get_peft_model(model: nn.Module, lora_config: LoraConfig, skip_lora: bool = False) -> PeftModel:
    """`peft.get_peft_model` for a model with offloaded experts. `lora_config` is not changed.

    `skip_lora` freezes the experts' adapters, and leaves them out of the gradient that passes through the experts.
    """
    _require_plain_offloaded(model, "model.add_adapter(name, config)")
    return _wrap(model, _translate(model, lora_config, Extras(skip_lora)))


def load_adapter(model: nn.Module, folder: str | os.PathLike[str], is_trainable: bool = False) -> PeftModel:
    """Adds a saved adapter to a model with offloaded experts: PEFT's, a per-expert one, or kt-kernel's."""
    _require_plain_offloaded(model, "model.load_adapter(folder, name)")
    saved = SavedAdapter(model, folder, is_trainable, {})
    wrapped = _wrap(model, saved.config)
    try:
        saved.load_into(wrapped, "default")
    except ValueError:
        wrapped.unload()
        raise
    return wrapped if is_trainable else wrapped.eval()
