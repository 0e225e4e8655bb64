"""`nn.Linear`, and PEFT's LoRA layer around one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from kt_kernel.models._positions import layer_positions, project_selected, setting
from kt_kernel.models.dense._hooks import has_hooks
from kt_kernel.models.dense._logits import defer_logits, is_deferring
from kt_kernel.models.dense._memo import Memo
from kt_kernel.models.dense._modules import KernelModule, product_dtype
from kt_kernel.ops._decoding import is_decoding, one_op
from kt_kernel.ops._step import draw_seed
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._joined_linear import can_join, joined_linear
from kt_kernel.ops.dense._linear import Layer, decode_plain, linear
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.weights._dense import in_use
from kt_kernel.weights._linear import may_round_inputs, packed_linear_of


def plain_layer(x: Tensor, weight: Tensor, bias: Tensor | None, threads: Threads) -> Layer | None:
    """None if the op does not take these. A subclass, such as another library's quantised weight, has its own ways."""
    packed = packed_linear_of(weight := in_use(weight))
    # `torch.compile` cannot trace the methods of a packed weight, so this asks it nothing.
    shape, plain = (packed.shape_of("linear"), []) if packed else (weight.shape, [weight])
    plain += [] if bias is None else [bias]
    if not (torch.compiler.is_compiling() or all(type(t) in (Tensor, nn.Parameter) for t in plain)):
        return None
    if len(shape) != 2 or x.shape[-1:] != shape[1:] or x.numel() == 0 or shape[0] == 0:
        return None
    if (dtype := product_dtype(x, *plain)) is None or dtype not in CORE_DTYPES:
        return None
    if packed is None:
        return Layer(weight, bias, None, None, None, 1.0, 0.0, dtype, threads.key)
    int8_products = threads.products == "int8" and may_round_inputs(weight)
    layer = Layer(packed.handle, bias, None, None, None, 1.0, 0.0, dtype, threads.key, list(shape), int8_products)
    return layer if dtype == torch.bfloat16 else None


def _run(module: nn.Module, x: Tensor, layer: Layer | None) -> Tensor | None:
    """None if the stock class must compute it."""
    if layer is not None and is_deferring(module):
        return defer_logits(x, layer)
    if layer is None or layer.dtype != torch.bfloat16:
        return None
    return project_selected(module, partial(linear, layer=layer), x)


def is_plain_step(module: nn.Module, x: Tensor) -> bool:
    """Whether this is a step of generation in BF16, of which nothing is left out or put off."""
    if not is_decoding(x) or layer_positions.get() is not None or is_deferring(module):
        return False
    return not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") is torch.bfloat16


def decoding_arguments(layer: Layer | None) -> tuple[Any, ...] | None:
    """The last ones of `decode_plain`. None unless it takes this layer, with or without autocast."""
    if layer is None or layer.packed_shape or layer.dropout:
        return None
    if not all(tensor is None or tensor.dtype is torch.bfloat16 for tensor in (layer.weight, layer.bias)):
        return None
    is_contiguous = all(tensor is None or tensor.is_contiguous() for tensor in layer.parameters)
    return (*layer.parameters, layer.scale) if is_contiguous else None


class Linear(KernelModule):
    part = "linear"
    weight: Tensor
    bias: Tensor | None

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return type(module).forward is nn.Linear.forward

    def forward(self, input: Tensor) -> Tensor:
        if is_plain_step(self, input):
            width = input.shape[-1]
            if (memo := Memo.of(self, width)) is None:
                memo = Memo()
                layer = plain_layer(input, memo.get(self, "weight"), memo.get(self, "bias"), self.kernel_threads)
                memo.keep(self, decoding_arguments(layer), width)
            if memo.result:
                return decode_plain(input, self.kernel_threads, *memo.result)
        return self._project(input)

    @one_op
    def _project(self, input: Tensor) -> Tensor:
        output = _run(self, input, plain_layer(input, self.weight, self.bias, self.kernel_threads))
        return project_selected(self, super().forward, input) if output is None else output


def threads_of(module: nn.Module) -> Threads | None:
    """None unless `module` is a linear layer that we run, or holds one."""
    return next((part.kernel_threads for part in module.modules() if isinstance(part, Linear)), None)


def _adapted_layer(module: Any, x: Tensor) -> Layer | None:
    """None unless the layer adds exactly one plain LoRA, and nothing watches its parts."""
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or len(names) != 1 or names[0] in module.lora_variant:
        return None
    base, a, b, drop = module.base_layer, *(of[names[0]] for of in (module.lora_A, module.lora_B, module.lora_dropout))
    if type(drop) not in (nn.Dropout, nn.Identity) or b.bias is not None or any(map(has_hooks, (base, a, b, drop))):
        return None
    dropout = drop.p if isinstance(drop, nn.Dropout) and drop.training else 0.0
    layer = plain_layer(x, base.weight, base.bias, module.kernel_threads)
    if layer is None or layer.dtype != torch.bfloat16 or dropout >= 1:
        return None
    if not all(factor.is_cpu and factor.dtype in CORE_DTYPES for factor in (a.weight, b.weight)):
        return None
    scale = float(module.scaling[names[0]])
    return layer._replace(a=a.weight, b=b.weight, seed=draw_seed(dropout), scale=scale, dropout=dropout)


def _adapted_memo(module: Any, x: Tensor, name: str, state: object) -> Memo:
    """Notes all that `_adapted_layer` reads. A layer with hooks on its parts is judged anew at every step."""
    memo = Memo()
    base = memo.get(module, "base_layer")
    a, b, drop = (memo.get(memo.get(module, part), name) for part in ("lora_A", "lora_B", "lora_dropout"))
    for part in (base, a, b):
        memo.get(part, "weight")
        memo.get(part, "bias")
    for table in ("scaling", "lora_variant"):
        memo.item(memo.get(module, table), name)
    memo.get(drop, "training")
    memo.item(vars(drop), "p")
    memo.expect_no_hooks(base, a, b, drop)
    drops = drop.training and getattr(drop, "p", 0)  # `_adapted_layer` would draw a seed
    return memo.keep(module, None if drops else decoding_arguments(_adapted_layer(module, x)), state)


def _decode_adapted(module: Any, x: Tensor) -> Tensor | None:
    """None unless `decode_plain` takes the layer."""
    if module.disable_adapters or module.merged or len(names := module.active_adapters) != 1:
        return None
    if (memo := Memo.of(module, state := (names[0], x.shape[-1]))) is None:
        if names[0] not in module.lora_A:
            return None
        memo = _adapted_memo(module, x, names[0], state)
    return decode_plain(x, module.kernel_threads, *memo.result) if memo.result else None


class LoraLinear(KernelModule):
    """Quantising the sum would lose most of an adapter, so a merged layer has a plain weight until it is unmerged."""

    part = "adapter"
    base_layer: Linear

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return type(module) is lora.Linear and isinstance(module.base_layer, Linear)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_plain = not (args or kwargs or torch.compiler.is_compiling())
        if is_plain and is_plain_step(self, x) and (output := _decode_adapted(self, x)) is not None:
            return output
        return self._project(is_plain, x, *args, **kwargs)

    @one_op
    def _project(self, is_plain: bool, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if is_plain and (output := _run(self, x, _adapted_layer(self, x))) is not None:
            return output
        if torch.compiler.is_compiling() or not self.lora_variant:
            return super().forward(x, *args, **kwargs)
        # DoRA sends an identity matrix through the factors, whose rows would pass for positions if they were as many.
        with setting(layer_positions, None):
            return super().forward(x, *args, **kwargs)

    def merge(self: Any, *args: Any, **kwargs: Any) -> None:
        if packed_linear_of(coded := self.base_layer.weight):
            vars(self)["_kt_moe_coded"] = coded
            self.base_layer.weight = nn.Parameter(coded.unpack(), coded.requires_grad)
        try:
            self.stock_class.merge(self, *args, **kwargs)
        finally:
            self._put_back_codes()

    def unmerge(self: Any) -> None:
        self.stock_class.unmerge(self)
        self._put_back_codes()

    def _put_back_codes(self) -> None:
        if not self.merged and (coded := vars(self).pop("_kt_moe_coded", None)) is not None:
            converted = coded.to(self.base_layer.weight)  # The same object stays tied to an embedding.
            self.base_layer.weight = coded if converted is coded else nn.Parameter(converted, requires_grad=False)


def _layer_of(module: object, x: Tensor) -> Layer | None:
    """What a call of `module` computes. None unless the op may stand in for the call."""
    if not isinstance(module, Linear | LoraLinear) or has_hooks(module) or "forward" in vars(module):
        return None
    if isinstance(module, LoraLinear):
        adapted: Any = module
        if any(getattr(drop, "p", 0) and drop.training for drop in adapted.lora_dropout.values()):
            return None  # `_adapted_layer` would draw a seed.
        if not (adapted.disable_adapters and not adapted.merged):
            return _adapted_layer(module, x)
        return _layer_of(module.base_layer, x)
    layer = plain_layer(x, module.weight, module.bias, module.kernel_threads)
    return layer if layer is not None and layer.dtype == torch.bfloat16 else None


def project_together(first: nn.Module, second: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """`first(x)` and `second(x)`, for layers with far fewer outputs than inputs, whose time goes to reading `x`."""
    is_joined = not (torch.compiler.is_compiling() or is_decoding(x))
    layers = [_layer_of(module, x) for module in (first, second)] if is_joined else []
    if not layers or layers[0] is None or layers[1] is None or not can_join(layers[0], layers[1]):
        return first(x), second(x)
    both = project_selected(first, partial(joined_linear, first=layers[0], second=layers[1]), x)
    return both.tensor_split([layers[0].shape[0]], -1)
