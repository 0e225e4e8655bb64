"""An adapter that loads together with its base, as transformers loads one: the model is returned, not a PeftModel."""

from functools import partial
from typing import Any

from peft import PeftModel
from torch import nn

from kt_kernel.base._private import mark_adapter_loaded

_WRAPPER = "_kt_moe_own_adapter"


def keep_as_own(wrapped: PeftModel) -> None:
    """From now on the model inside `wrapped` is used by itself, with the adapter still on it."""
    model = wrapped.get_base_model()
    vars(model)[_WRAPPER] = wrapped, model.save_pretrained
    vars(model)["save_pretrained"] = partial(_save_adapter, model)
    mark_adapter_loaded(model, True)


def _save_adapter(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Trained experts are saved beside it, which transformers would not do for a model that has the mark."""
    mark_adapter_loaded(model, False)
    try:
        vars(model)[_WRAPPER][0].save_pretrained(*args, **kwargs)
    finally:
        mark_adapter_loaded(model, True)


def has_own_adapter(model: nn.Module) -> bool:
    return _WRAPPER in vars(model)


def drop_own_adapter(model: nn.Module) -> None:
    """Leaves the plain base, if the model came with an adapter."""
    if has_own_adapter(model):
        wrapped, vars(model)["save_pretrained"] = vars(model).pop(_WRAPPER)
        mark_adapter_loaded(model, False)
        wrapped.unload()
        vars(model).pop("peft_config", None)  # PEFT 0.18 leaves it.
