"""Rotary embedding. Every family has its own functions, so each is recognised by what it computes."""

import functools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel.models.dense._forwards import Function, Names
from kt_kernel.models.dense._trials import agree, trial_values
from kt_kernel.ops._decoding import is_plain_bf16, needs_no_graph, one_op
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._one_token import rotate_token
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.ops.dense._tokens import rotate

_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")
_HEADS_AFTER_LENGTH = {"unsqueeze_dim": 2}


class _Form(NamedTuple):
    copies: int  # of each angle: one run of the angles after the other, or with `trailing` the copies as neighbours
    interleaved: bool
    trailing: bool = False

    def split(self, angles: Tensor) -> Sequence[Tensor]:
        return angles.unflatten(-1, (-1, self.copies)).unbind(-1) if self.trailing else angles.chunk(self.copies, -1)

    def repeat(self, angles: Tensor) -> Tensor:
        return angles.repeat_interleave(self.copies, -1) if self.trailing else angles.tile(self.copies)


_FORMS = (_Form(2, False), _Form(2, True), _Form(1, False), _Form(1, True), _Form(2, True, True))


def our_rotary(threads: Threads, names: Names) -> Names:
    """For `with_globals`."""
    return {name: partial(apply_rotary, names[name], threads) for name in _ROTARY_FUNCTIONS if name in names}


def apply_rotary(stock: Function, threads: Threads, *args: Any, **kwargs: Any) -> Any:
    """`stock` takes the queries and the keys, or only one of them, and then the cosines and the sines."""
    rotated = None
    if len(args) in (3, 4) and all(isinstance(one, Tensor) for one in args):
        *heads, cos, sin = args
        if not kwargs:
            rotated = _rotated(stock, threads, heads, cos, sin)
        elif kwargs == _HEADS_AFTER_LENGTH and all(one.dim() == 4 for one in heads):
            rotated = _rotated(stock, threads, [one.transpose(1, 2) for one in heads], cos, sin)
            rotated = rotated and [one.transpose(1, 2) for one in rotated]
    if not rotated:
        return stock(*args, **kwargs)
    return tuple(rotated) if len(rotated) > 1 else rotated[0]


def _rotated(
    stock: Function, threads: Threads, heads: list[Tensor], cos: Tensor, sin: Tensor
) -> Sequence[Tensor] | None:
    q, k = heads[0], heads[-1]
    if not _are_plain(q, k, cos, sin) or (form := _form_of(stock, len(heads), q.shape[-1], cos.shape[-1])) is None:
        return None
    if q.shape[2] == 1 and needs_no_graph() and all(map(is_plain_bf16, (q, k, cos, sin))):
        is_usual = len(heads) == 2 and not form.trailing
        return _rotate_token(stock, form, threads, q, k, cos, sin) if is_usual else None
    cosines, sines = form.split(cos), form.split(sin)
    if form.copies > 1 and not (torch.equal(*cosines) and torch.equal(*sines)):
        return None
    return [rotate(one, cosines[0], sines[0], form.interleaved, threads, form.trailing) for one in heads]


@one_op
def _rotate_token(stock: Function, form: _Form, threads: Threads, *args: Tensor) -> Any:
    q, k, cos, sin = args
    return rotate_token(q, k, cos, sin, form.copies, form.interleaved, threads) or stock(*args)


def _are_plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        all(t.is_cpu and t.dtype == q.dtype and t.numel() > 0 for t in (q, k, cos, sin))
        and q.dtype in CORE_DTYPES
        and q.dim() == k.dim() == cos.dim() + 1 == 4
        and (len(q), *q.shape[2:]) == (len(k), *k.shape[2:])
        and cos.shape == sin.shape
        and cos.shape[:2] in ((1, q.shape[2]), (len(q), q.shape[2]))
        and not (cos.requires_grad or sin.requires_grad)
    )


@functools.cache
def _form_of(stock: Function, tensors: int, width: int, angles: int) -> _Form | None:
    fitting = (form for form in _FORMS if angles % form.copies == 0 and 2 * angles <= width * form.copies)
    return next(
        (form for form in fitting if _computes(stock, form, trial_values(tensors, 1, 2, 3, width), angles)), None
    )


def _computes(stock: Function, form: _Form, heads: Tensor, angles: int) -> bool:
    turns = torch.arange(1, 3 * angles // form.copies + 1, dtype=torch.float32, device="cpu").view(1, 3, -1)
    ours = [rotate(one, turns.cos(), turns.sin(), form.interleaved, Threads(1), form.trailing) for one in heads]
    call = partial(stock, *heads, form.repeat(turns.cos()), form.repeat(turns.sin()))
    return agree(call, ours if len(ours) > 1 else ours[0])
