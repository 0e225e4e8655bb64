"""`nn.Linear`, and PEFT's LoRA layer around one."""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from kt_kernel.base._patching import around
from kt_kernel.models.dense._forwards import set_forward, settings_of
from kt_kernel.models.dense._hooks import has_hooks
from kt_kernel.models.dense._logits import defer_logits, is_deferring
from kt_kernel.ops._step import draw_seed
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._linear import Layer, linear
from kt_kernel.ops.dense._operands import product_dtype
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.weights._coded import CodedWeight


def take_over(module: nn.Module, threads: Threads) -> bool:
    return type(module).forward is nn.Linear.forward and set_forward(module, _forward, threads)


def threads_of(module: nn.Module) -> Threads | None:
    """None unless `module` is a layer that we run, or wraps one."""
    return next((settings[0] for part in module.modules() if (settings := settings_of(part, _forward))), None)


def take_over_adapters(model: nn.Module) -> None:
    """PEFT's layers around those that we run."""
    for module in model.modules():
        if type(module) is lora.Linear and (settings := settings_of(module.base_layer, _forward)):
            set_forward(module, _adapted_forward, *settings)


@around(lora.LoraModel, "inject_adapter")
def _inject_adapter(stock: Callable[..., Any], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    stock(tuner, model, *args, **kwargs)
    take_over_adapters(model)


def plain_layer(x: Tensor, weight: Tensor, bias: Tensor | None, threads: Threads) -> Layer | None:
    """None if the op does not take these. A subclass, such as another library's quantised weight, has its own ways."""
    parameters = [weight] if bias is None else [weight, bias]
    if not (torch.compiler.is_compiling() or all(type(t) in (Tensor, nn.Parameter, CodedWeight) for t in parameters)):
        return None
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or x.numel() == 0 or weight.numel() == 0:
        return None
    if (dtype := product_dtype(x, *parameters)) is None or dtype not in CORE_DTYPES:
        return None
    layer = Layer(weight, bias, None, None, None, 1.0, 0.0, dtype, threads.key)
    if isinstance(weight, CodedWeight):
        layer = layer._replace(int8_products=threads.products == "int8")
        return layer._replace(weight=weight.codes, coding=weight.coding, coded_shape=list(weight.shape))
    return layer


def _run(module: nn.Module, x: Tensor, layer: Layer | None) -> Tensor:
    if layer is not None and is_deferring(module):
        return defer_logits(x, layer)
    if layer is not None and layer.dtype == torch.bfloat16:
        return linear(x, layer)
    return type(module).forward(module, x)


def _forward(module: Any, threads: Threads, input: Tensor) -> Tensor:
    return _run(module, input, plain_layer(input, module.weight, module.bias, threads))


def _adapted_layer(module: Any, threads: Threads, x: Tensor) -> Layer | None:
    """None unless the layer adds exactly one plain LoRA, and nothing watches its parts."""
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or len(names) != 1 or names[0] in module.lora_variant:
        return None
    base, a, b, drop = module.base_layer, *(of[names[0]] for of in (module.lora_A, module.lora_B, module.lora_dropout))
    if type(drop) not in (nn.Dropout, nn.Identity) or b.bias is not None or any(map(has_hooks, (base, a, b, drop))):
        return None
    dropout = drop.p if isinstance(drop, nn.Dropout) and drop.training else 0.0
    layer = plain_layer(x, base.weight, base.bias, threads)
    if layer is None or layer.dtype != torch.bfloat16 or dropout >= 1:
        return None
    if not all(factor.is_cpu and factor.dtype in CORE_DTYPES for factor in (a.weight, b.weight)):
        return None
    scale = float(module.scaling[names[0]])
    return layer._replace(a=a.weight, b=b.weight, seed=draw_seed(dropout), scale=scale, dropout=dropout)


def _adapted_forward(module: Any, threads: Threads, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or torch.compiler.is_compiling():
        return type(module).forward(module, x, *args, **kwargs)
    return _run(module, x, _adapted_layer(module, threads, x))
