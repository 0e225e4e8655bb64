"""Rotary embedding. Every family has its own functions, so each is recognised by what it computes."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kt_kernel.base._patching import around
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.ops.dense._tokens import rotate

_NAMES = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")
_threads: ContextVar[Threads | None] = ContextVar("threads", default=None)


class _Form(NamedTuple):
    copies: int  # of each angle, side by side
    interleaved: bool


@contextmanager
def running_on(threads: Threads) -> Iterator[None]:
    """The functions are given no module, so one that we took over says here that the calls are its own."""
    token = _threads.set(threads)
    try:
        yield
    finally:
        _threads.reset(token)


def install(source: Any) -> None:
    """`source` is a family's Python module."""
    for name in _NAMES:
        stock = getattr(source, name, None)
        if isinstance(stock, nn.Module):  # the `kernels` package makes it one
            stock.forward = functools.partial(_apply, stock.forward)
        elif stock is not None:
            around(source, name)(_apply)


def update_references(module: nn.Module, source: Any) -> None:
    """Older transformers keeps the functions in a dict on each module. Another process knows only their own names."""
    for held in vars(module).values():
        if isinstance(held, dict):
            held.update({name: getattr(source, name) for name in _NAMES if inspect.isfunction(held.get(name))})


def _apply(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    threads = None if torch.compiler.is_compiling() else _threads.get()
    if threads is None or kwargs or len(args) != 4 or not _are_plain(*args):
        return stock(*args, **kwargs)
    q, k, cos, sin = args
    if (form := _form_of(stock, q.shape[-1], cos.shape[-1], threads)) is None:
        return stock(*args)
    cosines, sines = cos.chunk(form.copies, -1), sin.chunk(form.copies, -1)
    if form.copies > 1 and not (torch.equal(*cosines) and torch.equal(*sines)):
        return stock(*args)
    return tuple(rotate(heads, cosines[0], sines[0], form.interleaved, threads) for heads in (q, k))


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


def _form_of(stock: Callable[..., Any], width: int, angles: int, threads: Threads) -> _Form | None:
    forms = _forms(stock)
    if (width, angles) not in forms:
        fitting = [copies for copies in (2, 1) if angles % copies == 0 and 2 * angles <= width * copies]
        candidates = [_Form(copies, interleaved) for copies in fitting for interleaved in (False, True)]
        forms[width, angles] = next(
            (form for form in candidates if _computes(stock, form, width, angles, threads)), None
        )
    return forms[width, angles]


@functools.cache
def _forms(stock: Callable[..., Any]) -> dict[tuple[int, int], _Form | None]:
    return {}


def _computes(stock: Callable[..., Any], form: _Form, width: int, angles: int, threads: Threads) -> bool:
    q, k = torch.arange(2 * 2 * 3 * width, dtype=torch.float32, device="cpu").sin().view(2, 1, 2, 3, width)
    turns = torch.arange(1, 3 * angles // form.copies + 1, dtype=torch.float32, device="cpu").view(1, 3, -1)
    try:
        found = stock(q, k, turns.cos().tile(form.copies), turns.sin().tile(form.copies))
    except RuntimeError:  # it wants other shapes
        return False
    ours = [rotate(heads, turns.cos(), turns.sin(), form.interleaved, threads) for heads in (q, k)]
    return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in zip(found, ours, strict=True))
