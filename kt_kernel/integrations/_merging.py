"""Merging PEFT's LoRA into a quantised linear layer. Importing this installs it; other layers are left to PEFT.

Quantising the sum would lose most of an adapter, so a merged layer has a plain weight. The codes wait on PEFT's layer,
and an unmerge puts them back.
"""

from collections.abc import Callable
from typing import Any

from peft.tuners import lora
from torch import nn

from kt_kernel.base._patching import around
from kt_kernel.weights._coded import CodedWeight


@around(lora.Linear, "merge")
def _merge(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    base = layer.get_base_layer()
    if isinstance(coded := getattr(base, "weight", None), CodedWeight):
        vars(layer)["_kt_moe_coded"] = coded
        base.weight = nn.Parameter(coded.unpack(), requires_grad=False)
    try:
        stock(layer, *args, **kwargs)
    finally:
        _put_back_codes(layer)


@around(lora.Linear, "unmerge")
def _unmerge(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    stock(layer, *args, **kwargs)
    _put_back_codes(layer)


def _put_back_codes(layer: Any) -> None:
    if not layer.merged and (coded := vars(layer).pop("_kt_moe_coded", None)) is not None:
        base = layer.get_base_layer()
        base.weight = nn.Parameter(coded.to(base.weight.dtype), requires_grad=False)
