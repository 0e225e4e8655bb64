"""Rotary embedding. Every family has its own functions, so each is recognised by what it computes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel.ops._decoding import is_plain_bf16, needs_no_graph, one_op
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._one_token import rotate_token
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.ops.dense._tokens import rotate

ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")


class _Form(NamedTuple):
    copies: int  # of each angle, side by side
    interleaved: bool


def apply_rotary(stock: Callable[..., Any], threads: Threads, *args: Any, **kwargs: Any) -> Any:
    """`stock` is one of a family's ROTARY_FUNCTIONS."""
    if kwargs or len(args) != 4 or not _are_plain(*args):
        return stock(*args, **kwargs)
    q, k, cos, sin = args
    if (form := _form_of(stock, q.shape[-1], cos.shape[-1])) is None:
        return stock(*args)
    if q.shape[2] == 1 and needs_no_graph() and all(map(is_plain_bf16, args)):
        return _rotate_token(stock, form, threads, *args)
    cosines, sines = cos.chunk(form.copies, -1), sin.chunk(form.copies, -1)
    if form.copies > 1 and not (torch.equal(*cosines) and torch.equal(*sines)):
        return stock(*args)
    return tuple(rotate(heads, cosines[0], sines[0], form.interleaved, threads) for heads in (q, k))


@one_op
def _rotate_token(stock: Callable[..., Any], form: _Form, threads: Threads, *args: Tensor) -> Any:
    q, k, cos, sin = args
    return rotate_token(q, k, cos, sin, *form, threads) or stock(*args)


def _are_plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        all(isinstance(t, Tensor) and t.is_cpu and t.dtype == q.dtype and t.numel() > 0 for t in (q, k, cos, sin))
        and q.dtype in CORE_DTYPES
        and q.dim() == k.dim() == cos.dim() + 1 == 4
        and (len(q), *q.shape[2:]) == (len(k), *k.shape[2:])
        and cos.shape == sin.shape
        and cos.shape[:2] in ((1, q.shape[2]), (len(q), q.shape[2]))
        and not (cos.requires_grad or sin.requires_grad)
    )


@functools.cache
def _form_of(stock: Callable[..., Any], width: int, angles: int) -> _Form | None:
    fitting = [copies for copies in (2, 1) if angles % copies == 0 and 2 * angles <= width * copies]
    candidates = (_Form(copies, interleaved) for copies in fitting for interleaved in (False, True))
    return next((form for form in candidates if _computes(stock, form, width, angles)), None)


def _computes(stock: Callable[..., Any], form: _Form, width: int, angles: int) -> bool:
    q, k = torch.arange(2 * 2 * 3 * width, dtype=torch.float32, device="cpu").sin().view(2, 1, 2, 3, width)
    turns = torch.arange(1, 3 * angles // form.copies + 1, dtype=torch.float32, device="cpu").view(1, 3, -1)
    try:
        found = stock(q, k, turns.cos().tile(form.copies), turns.sin().tile(form.copies))
    except RuntimeError:  # it wants other shapes
        return False
    ours = [rotate(heads, turns.cos(), turns.sin(), form.interleaved, Threads(1)) for heads in (q, k)]
    return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in zip(found, ours, strict=True))
