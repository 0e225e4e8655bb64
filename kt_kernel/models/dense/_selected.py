"""The masks that transformers builds from an indexer's lists of keys, without the square of the length."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from kt_kernel.models.dense._forwards import Function, Names
from kt_kernel.models.dense._masks import LEAST_QUERIES, Mask
from kt_kernel.ops._memory import tensors_in
from kt_kernel.ops.dense._attention import Visible
from kt_kernel.ops.dense._deferred import Deferred, Values

aten = torch.ops.aten


class _Meaning(NamedTuple):
    indices: Tensor  # [batch, queries, any count], with -1 for no key
    marks: Literal["seen", "hidden", "nothing"] = "seen"  # Floats that mark the seen keys are added to the scores.
    before: Mask | None = None  # of other keys, which come first


class Selected(Mask):
    """It stays deferred while DeepSeek-V4 turns it into floats and joins it to the mask of its window."""

    meaning: _Meaning

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_unread = all(isinstance(one, Mask) and one.contents.cached is None for one in tensors_in(args))
        if not is_unread or (outline := _after(op, *args, **kwargs or {})) is None:
            return super().__torch_dispatch__(op, types, args, kwargs)
        return _selected(*outline, partial(Deferred.__torch_dispatch__, op, types, args, kwargs))

    def as_stock(self) -> Tensor:
        return self.contents.get()

    @cached_property
    def visible(self) -> Visible | None:
        indices, marks, before = self.meaning
        if marks != "seen":
            return None
        if before is None:
            return Visible(torch.zeros(*indices.shape[:2], 2, dtype=torch.int64, device="cpu"), None, indices.int())
        if (window := before.visible) is None:
            return None
        present = None if window.present is None else F.pad(window.present, (0, self.shape[-1] - before.shape[-1]))
        return Visible(window.spans, present, shifted(indices.int(), before.shape[-1]))


def _selected(shape: Sequence[int], dtype: torch.dtype, meaning: _Meaning, compute: Function) -> Selected:
    mask = Selected(tuple(shape), dtype, Values(compute))
    mask.meaning = meaning
    return mask


def _after(op: object, first: Any, *rest: Any, **options: Any) -> tuple[Sequence[int], torch.dtype, _Meaning] | None:
    """What the result of `op` stands for. None if it needs values."""
    if op is aten.cat.default and rest in ((-1,), (3,)) and [type(one) for one in first] == [Mask, Selected]:
        window, mask = first
        if (window.shape[:3], window.dtype) == (mask.shape[:-1], mask.dtype) and mask.meaning.before is None:
            shape = *window.shape[:3], window.shape[3] + mask.shape[3]
            return shape, mask.dtype, mask.meaning._replace(before=window)
    if not isinstance(first, Selected) or (meaning := first.meaning).before is not None:
        return None
    if op is aten.unsqueeze.default and first.dim() == 3 and rest == (1,):
        return (len(first), 1, *first.shape[1:]), first.dtype, meaning
    if op is aten.zeros_like.default and options.get("device") in (None, first.device):
        return first.shape, options.get("dtype") or first.dtype, meaning._replace(marks="nothing")
    if op is aten.bitwise_not.default and first.dtype == torch.bool and meaning.marks == "seen":
        return first.shape, first.dtype, meaning._replace(marks="hidden")
    if op is aten.masked_fill.Scalar and isinstance(where := rest[0], Selected) and where.shape == first.shape:
        hides = (meaning.marks, where.meaning.marks, rest[1]) == ("nothing", "hidden", -math.inf)
        return (first.shape, first.dtype, where.meaning._replace(marks="seen")) if hides else None
    return None


def shifted(indices: Tensor, keys: int) -> Tensor:
    """For when so many other keys come first."""
    return (indices + keys).masked_fill_(indices < 0, -1)


def indices_of(flags: Tensor) -> Tensor:
    """Of a boolean mask, [batch, queries, keys]."""
    if isinstance(flags, Selected) and flags.contents.cached is None and flags.meaning.marks == "seen":
        return flags.meaning.indices.int()
    return torch.where(flags, torch.arange(flags.shape[-1], dtype=torch.int32, device=flags.device), -1)


def can_defer(indices: Tensor) -> bool:
    is_long = indices.dim() == 3 and indices.shape[1] >= LEAST_QUERIES and indices.numel() > 0
    return is_long and indices.is_cpu and not torch.compiler.is_compiling()


def selection_mask(stock: Function, topk_indices: Tensor, kv_length: int) -> Tensor:
    """`stock` is transformers' `build_selection_mask`."""
    compute = partial(stock, topk_indices, kv_length)
    if not can_defer(topk_indices):
        return compute()
    return _selected((*topk_indices.shape[:2], kv_length), torch.bool, _Meaning(topk_indices), compute)


def _attention_mask(
    stock: Function, config: PreTrainedConfig, topk_indices: Tensor, query_states: Tensor, kv_length: int
) -> Tensor | None:
    """`stock` is transformers' `build_attention_mask_from_topk`. What it makes of one query shows the mask's dtype."""
    if not can_defer(topk_indices) or (sample := stock(config, _NO_KEY, query_states.new_empty(0), 1)) is None:
        return stock(config, topk_indices, query_states, kv_length)
    shape = len(topk_indices), 1, topk_indices.shape[1], kv_length
    compute = partial(stock, config, topk_indices, query_states.new_empty(0), kv_length)
    return _selected(shape, sample.dtype, _Meaning(topk_indices), compute)


_NO_KEY = torch.full((1, 1, 1), -1, device="cpu")
_MAKERS: dict[str, Function] = {
    "build_selection_mask": selection_mask,
    "build_attention_mask_from_topk": _attention_mask,
}


def our_selection_masks(names: Names) -> Names:
    """For `with_globals`."""
    return {name: partial(ours, names[name]) for name, ours in _MAKERS.items() if name in names}
