"""Tells the modules of a running decoder layer which positions of the batch to compute. `_padding.py` chooses them.

Tensors keep their shapes between modules, so any module may compute more positions than it must.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kt_kernel.ops._selection import Selection
from kt_kernel.ops.dense._attention import Visible

# Moving a linear layer's rows costs about as much as multiplying this share of them.
_LEAST_SAVING = 1 / 16


class Positions(NamedTuple):
    """Of one call of a backbone."""

    seen: Selection  # those that bear on the loss, if only through their keys and values
    read: Selection  # those whose last hidden states may be read
    last_modules: frozenset[nn.Module]  # no other position sees their results, so they compute only `read`


# The named arguments of the language model that is running. Its backbone gets no labels.
model_call: ContextVar[Mapping[str, Any] | None] = ContextVar("model_call", default=None)
layer_positions: ContextVar[Positions | None] = ContextVar("layer_positions", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def selection_for(module: nn.Module, shape: tuple[int, ...]) -> Selection | None:
    """None unless some positions can be left out, and `shape` is [batch, length] or [batch x length]."""
    if torch.compiler.is_compiling() or (positions := layer_positions.get()) is None:
        return None
    selection = positions.read if module in positions.last_modules else positions.seen
    is_batch = shape in (selection.computed.shape, (selection.size,))
    return selection if is_batch and selection.count < selection.size else None


def project_selected(module: nn.Module, project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`project(x)`, for a linear layer."""
    selection = selection_for(module, x.shape[:-1])
    if selection is None or selection.count > (1 - _LEAST_SAVING) * selection.size:
        return project(x)
    return selection.apply(project, x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def attend_selected(module: nn.Module, attend: Callable[[Visible], Tensor], visible: Visible) -> Tensor:
    """`attend(visible)`, which is [batch, length, ...]. A query that sees no key costs next to nothing."""
    if (selection := selection_for(module, visible.spans.shape[:2])) is None:
        return attend(visible)
    output = attend(visible.only(selection.computed))
    if not selection.has_copies:
        return output
    return selection.spread(selection.gather(output.flatten(0, 1))).view(output.shape)
