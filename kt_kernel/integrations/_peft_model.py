"""`get_peft_model` and `load_adapter`: PEFT's calls, for a model that must have packed experts."""

import copy
import os
from typing import Any

import peft
from peft import LoraConfig, PeftModel
from torch import nn

from kt_kernel.adapters._lora_layer import Extras, attach
from kt_kernel.adapters._own_adapter import has_own_adapter
from kt_kernel.integrations._peft import open_saved
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.models._saving import has_adapters


def _require_plain_offloaded(model: nn.Module, instead: str) -> None:
    if has_adapters(model):
        raise ValueError(f"this model has adapters already; to add another, call {instead}")
    if not offloaded_modules(model):
        raise ValueError("this model has no offloaded experts: use kt_kernel.from_pretrained or offload_experts first")


def get_peft_model(
    model: nn.Module, lora_config: LoraConfig, skip_lora: bool = False, **peft_kwargs: Any
) -> PeftModel | peft.PeftMixedModel:
    """`peft.get_peft_model`, which gets the other keywords. `lora_config` is not changed.

    `skip_lora` freezes the experts' adapters, and leaves them out of the gradient that passes through the experts.
    """
    _require_plain_offloaded(model, "model.add_adapter(name, config)")
    if not isinstance(lora_config, LoraConfig) or lora_config.peft_type != peft.PeftType.LORA:
        raise TypeError(f"offloaded experts take a peft.LoraConfig, not {type(lora_config).__name__}")
    config = copy.deepcopy(lora_config)
    config.base_model_name_or_path = None
    attach(config, Extras(skip_lora))
    return peft.get_peft_model(model, config, **peft_kwargs)


def load_adapter(
    model: nn.Module, folder: str | os.PathLike[str] | None = None, *peft_args: Any, **peft_kwargs: Any
) -> PeftModel:
    """Adds a saved adapter to a model with offloaded experts: PEFT's, a per-expert one, or kt-kernel's.

    The arguments, such as `adapter_name`, `is_trainable` and `revision`, are those of `PeftModel.from_pretrained`.
    True or False after the folder is `is_trainable`.
    """
    if not has_own_adapter(model):
        _require_plain_offloaded(model, "model.load_adapter(folder, name)")
    if peft_args and isinstance(peft_args[0], bool):
        peft_args = peft_kwargs.pop("adapter_name", "default"), *peft_args
    arguments: Any = () if folder is None else (folder, *peft_args)
    return open_saved(model, *arguments, **peft_kwargs)
