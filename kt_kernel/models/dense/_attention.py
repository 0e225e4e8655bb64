"""Attention layers, which run their stock `forward` with our attention and rotary functions.

Some layers branch on the name of their attention implementation, so it stays "sdpa" or "eager". Each layer gets an
attention interface of its own instead, in which those names mean our kernel.
"""

import copy
import functools
import inspect
import sys
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from kt_kernel import _core
from kt_kernel.models._positions import attend_selected
from kt_kernel.models.dense._forwards import Function, Names, reused_copy, with_globals
from kt_kernel.models.dense._latent import expand_by_token, expands_as_usual
from kt_kernel.models.dense._masks import LEAST_QUERIES, Mask, causal_spans, visible_through
from kt_kernel.models.dense._modules import KernelModule, product_dtype
from kt_kernel.models.dense._rotary import our_rotary
from kt_kernel.models.dense._selected import our_selection_masks
from kt_kernel.ops._decoding import is_plain_bf16, needs_no_graph, one_op
from kt_kernel.ops.dense._attention import Visible, attention
from kt_kernel.ops.dense._one_token import attend_one_query
from kt_kernel.ops.dense._threads import Threads

_KNOWN = frozenset({"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "kwargs"})
_MASK_DTYPES = torch.bool, torch.bfloat16, torch.float32


class Attention(KernelModule):
    part = "attention"
    compiled_forward: ClassVar[Function]  # made ahead, since `torch.compile` cannot trace the making

    def __init_subclass__(cls) -> None:
        cls.compiled_forward = with_globals(cls.stock_class.forward, _our_interface)

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        is_on_interface = hasattr(sys.modules[type(module).__module__], "ALL_ATTENTION_FUNCTIONS")
        has_config = isinstance(getattr(module, "config", None), PreTrainedConfig)
        return type(module).__name__.endswith(("Attention", "MLA")) and is_on_interface and has_config

    def forward(self, *args: Any, **kwargs: Any) -> object:
        if torch.compiler.is_compiling():
            return self.compiled_forward(*args, **kwargs)
        return reused_copy(self.stock_class.forward, _our_functions, self.kernel_threads)(self, *args, **kwargs)

    def expand_kv(self: Any, *args: Tensor, **kwargs: Tensor) -> object:
        """Only latent attention has this method to override, and calls it."""
        stock = self.stock_class.expand_kv
        is_usual_call = len(args) == 2 and not kwargs and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if (
            is_usual_call
            and all(one.dim() == 4 and one.shape[1] == 1 for one in args)
            and expands_as_usual(stock, self)
        ):
            return expand_by_token(self, *args)
        return stock(self, *args, **kwargs)


def _our_functions(threads: Threads, names: Names) -> Names:
    ours = our_rotary(threads, names) | our_selection_masks(names)
    if eager := names.get("eager_attention_forward"):
        ours["eager_attention_forward"] = partial(_attend_eagerly, eager)
    return ours | {"ALL_ATTENTION_FUNCTIONS": _Interface(names.get("ALL_ATTENTION_FUNCTIONS", AttentionInterface()))}


class _Interface(AttentionInterface):
    """Whatever `stock` holds when it is asked, with our kernel for "sdpa"."""

    def __init__(self, stock: AttentionInterface) -> None:
        super().__init__()
        self._stock = stock

    def __getitem__(self, name: str) -> Function:
        return self._ours(self._stock[name])

    def get_interface(self, attn_implementation: str, default: Function) -> Function:
        return self._ours(self._stock.get_interface(attn_implementation, default))

    def _ours(self, function: Function) -> Function:
        return partial(_attend, function, False) if function is self._stock["sdpa"] else function


def _our_interface(names: Names) -> Names:
    """A plain table, which `torch.compile` can trace."""
    stock, ours = names.get("ALL_ATTENTION_FUNCTIONS", AttentionInterface()), AttentionInterface()
    ours.update(stock, sdpa=partial(_attend, stock["sdpa"], False))
    return {"ALL_ATTENTION_FUNCTIONS": ours}


def _attend_eagerly(stock: Function, module: Any, *args: Any, **kwargs: Any) -> object:
    """Whoever chooses "eager" wants the weights. Sinks leave no choice, as "sdpa" has none."""
    if kwargs.get("s_aux") is None or len(args) != 4:
        return stock(module, *args, **kwargs)
    return _attend(stock, True, module, *args, **kwargs)


def _attend(
    stock: Function,
    is_eager: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    tensors = query, key, value, attention_mask
    if args or not _covers_options(stock, is_eager, module, kwargs):
        return _attend_as_stock(stock, module, *tensors, *args, **kwargs)
    return _attend_by_kernel(stock, is_eager, module, *tensors, kwargs)


@one_op
def _attend_by_kernel(
    stock: Function,
    is_eager: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    if _covers(query, key, value):
        batch, _, queries, width = query.shape
        scale = float(width**-0.5 if options.get("scaling") is None else options["scaling"])
        sinks = options["s_aux"] if is_eager else None
        if queries < LEAST_QUERIES:
            if _is_row_of_flags_or_floats(mask, query, key):
                return attend_one_query(query, key, value, mask, sinks, scale, module.kernel_threads), None
        else:
            is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
            if visible := _visible(mask, is_causal and not is_eager, batch, queries, key.shape[2]):
                attend = partial(attention, query, key, value, sinks=sinks, scale=scale, threads=module.kernel_threads)
                return attend_selected(module, attend, visible), None
    return _attend_as_stock(stock, module, query, key, value, mask, **options)


def _attend_as_stock(
    stock: Function,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    return stock(module, query, key, value, mask.as_stock() if isinstance(mask, Mask) else mask, *args, **kwargs)


def _is_one_query(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """As in generation. Its kernel has no backward."""
    return needs_no_graph() and query.shape[2] == 1 and all(map(is_plain_bf16, (query, key, value))) and key.numel() > 0


def _is_row_of_flags_or_floats(mask: Tensor | None, query: Tensor, key: Tensor) -> bool:
    if mask is None:
        return True
    if type(mask) is not Tensor or mask.dtype not in _MASK_DTYPES or mask.shape[2:] != (1, key.shape[2]):
        return False
    return mask.shape[0] in (1, query.shape[0]) and mask.shape[1] in (1, query.shape[1])


def _visible(mask: Tensor | None, is_causal: bool, batch: int, queries: int, keys: int) -> Visible | None:
    if mask is None:
        return Visible(causal_spans(batch, queries, keys, 0 if is_causal else keys))
    return None if torch.compiler.is_compiling() else visible_through(mask, batch, queries, keys)


def _covers(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if product_dtype(query, key, value) != torch.bfloat16 or query.numel() == 0:
        return False
    if query.shape[2] < LEAST_QUERIES and not _is_one_query(query, key, value):
        return False
    keys, values = key.shape, value.shape
    return max(keys[-1], values[-1]) <= _core.MAX_HEAD_WIDTH and keys[:3] == values[:3] and keys[0] == query.shape[0]


def _covers_options(stock: Function, is_eager: bool, module: Any, options: dict[str, object]) -> bool:
    if options.get("dropout") or options.get("softcap") is not None:
        return False
    if options.get("output_attentions", module.config.output_attentions):
        return False
    if torch.compiler.is_compiling():
        return not is_eager and options.get("position_bias") is None
    if any(options.get(name) is not None for name in _other_parameters(stock)):
        return False
    return not is_eager or _has_plain_sinks(stock, module)


@functools.cache
def _other_parameters(stock: Function) -> frozenset[str]:
    return frozenset(inspect.signature(stock).parameters) - _KNOWN - {"s_aux"}


_verdicts: dict[Function, bool] = {}


def _has_plain_sinks(stock: Function, module: nn.Module) -> bool:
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
