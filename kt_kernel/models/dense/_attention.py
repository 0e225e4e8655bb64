"""Attention, through transformers' interfaces for its function and its mask.

Models ask for their implementation's name in many places, so it stays "sdpa" or "eager". Our functions go around those
two, and pass on every call that is not from a module that we took over.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from kt_kernel import _core
from kt_kernel.base._patching import around
from kt_kernel.models.dense import _rotary
from kt_kernel.models.dense._forwards import set_forward, settings_of
from kt_kernel.models.dense._masks import Mask, causal_spans, visible_through
from kt_kernel.ops.dense._attention import Visible, attention
from kt_kernel.ops.dense._operands import product_dtype
from kt_kernel.ops.dense._threads import Threads

Stock = Callable[..., Any]

# A panel holds 64 queries. With fewer than this, as in decoding, PyTorch is faster.
_LEAST_QUERIES = 8
_KNOWN = frozenset({"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "kwargs"})

# By identity: a config has no hash, and whatever is set on one is saved with it.
_configs: WeakValueDictionary[int, PreTrainedConfig] = WeakValueDictionary()


def take_over(module: Any, threads: Threads) -> bool:
    source = sys.modules[type(module).__module__]
    if not (type(module).__name__.endswith(("Attention", "MLA")) and hasattr(source, "ALL_ATTENTION_FUNCTIONS")):
        return False
    if not isinstance(getattr(module, "config", None), PreTrainedConfig) or not set_forward(module, _forward, threads):
        return False
    _serve(module)
    return True


def _serve(module: Any) -> None:
    _install(source := sys.modules[type(module).__module__])
    _rotary.update_references(module, source)
    _configs[id(module.config)] = module.config


@functools.cache
def _register() -> None:
    AttentionInterface.register("sdpa", partial(_attend, AttentionInterface()["sdpa"], False))
    for name in ("sdpa", "eager"):
        AttentionMaskInterface.register(name, partial(_mask, AttentionMaskInterface()[name], name))


@functools.cache
def _install(source: Any) -> None:
    _register()
    _rotary.install(source)
    if hasattr(source, "eager_attention_forward"):
        around(source, "eager_attention_forward")(_attend_eagerly)


def _forward(module: Any, threads: Threads, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return type(module).forward(module, *args, **kwargs)
    if _configs.get(id(module.config)) is None:  # a copy of the model, perhaps in another process
        _serve(module)
    with _rotary.running_on(threads):
        return type(module).forward(module, *args, **kwargs)


def _mask(stock: Stock, name: str, *args: Any, **arguments: Any) -> Any:
    if torch.compiler.is_compiling() or args or id(arguments.get("config")) not in _configs:
        return stock(*args, **arguments)
    if torch.device(arguments.get("device", "cpu")).type != "cpu" or arguments.get("q_length", 0) < _LEAST_QUERIES:
        return stock(**arguments)
    if product_dtype(torch.empty(0, dtype=arguments.get("dtype"), device="cpu")) != torch.bfloat16:
        return stock(**arguments)
    return Mask.of(stock, arguments, torch.bool if name == "sdpa" else arguments["dtype"])


def _attend_eagerly(stock: Stock, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Whoever chooses "eager" wants the weights. Sinks leave no choice, as "sdpa" has none."""
    if kwargs.get("s_aux") is None or len(args) != 4:
        return stock(module, *args, **kwargs)
    return _attend(stock, True, module, *args, **kwargs)


def _attend(
    stock: Stock,
    is_eager: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    settings = settings_of(module, _forward)
    if settings and not args and _covers(stock, is_eager, module, query, key, value, kwargs):
        is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        if visible := _visible(attention_mask, is_causal and not is_eager, len(query), query.shape[2], key.shape[2]):
            scale = query.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
            sinks = kwargs["s_aux"] if is_eager else None
            return attention(query, key, value, visible, sinks, float(scale), *settings), None
    mask = attention_mask.as_stock() if isinstance(attention_mask, Mask) else attention_mask
    return stock(module, query, key, value, mask, *args, **kwargs)


def _visible(mask: Tensor | None, is_causal: bool, batch: int, queries: int, keys: int) -> Visible | None:
    if mask is None:
        return Visible(causal_spans(batch, queries, keys, 0 if is_causal else keys))
    return None if torch.compiler.is_compiling() else visible_through(mask, batch, queries, keys)


def _covers(stock: Stock, is_eager: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, options: Any) -> bool:
    if product_dtype(query, key, value) != torch.bfloat16 or query.shape[2] < _LEAST_QUERIES or query.numel() == 0:
        return False
    if max(key.shape[-1], value.shape[-1]) > _core.MAX_HEAD_WIDTH or key.shape[:3] != value.shape[:3]:
        return False
    if len(key) != len(query) or options.get("dropout") or options.get("softcap") is not None:
        return False
    if options.get("output_attentions", module.config.output_attentions):
        return False
    if torch.compiler.is_compiling():
        return not is_eager and options.get("position_bias") is None
    if any(options.get(name) is not None for name in _other_parameters(stock)):
        return False
    return not is_eager or _has_plain_sinks(stock, module)


@functools.cache
def _other_parameters(stock: Stock) -> frozenset[str]:
    return frozenset(inspect.signature(stock).parameters) - _KNOWN - {"s_aux"}


_verdicts: dict[Stock, bool] = {}


def _has_plain_sinks(stock: Stock, module: Any) -> bool:
    """Every family has its own eager function, so it is recognised by what it computes, on small and large scores."""
    if stock not in _verdicts:
        trial, sinks = copy.copy(module), torch.tensor([1.5, -0.5], device="cpu")
        vars(trial).update(sinks=sinks, num_key_value_groups=1, training=False)
        query, key, value = torch.arange(3 * 2 * 6 * 4.0, device="cpu").square().sin().view(3, 1, 2, 6, 4)
        query = query * torch.logspace(0, 2, 6, device="cpu")[:, None]
        with torch.autocast("cpu", enabled=False):
            found, _ = stock(trial, query, key, value, None, scaling=1.0, s_aux=sinks)
            scores = torch.cat([query @ key.mT, sinks.view(1, 2, 1, 1).expand(1, 2, 6, 1)], -1)
            expected = (scores.softmax(-1)[..., :-1] @ value).transpose(1, 2)
        _verdicts[stock] = found.shape == expected.shape and torch.allclose(found, expected, atol=1e-4)
    return _verdicts[stock]
