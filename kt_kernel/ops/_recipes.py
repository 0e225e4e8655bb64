"""Lets backward compute a tensor again where that is cheap, so that forward need not keep it.

Within `recomputing`, such ops note how they made their results. An op that would save one of those results, or a view
of it, saves the tensors that it was made from, which autograd mostly holds anyway. The bits stay the same.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Autograd's nodes whose results are views. An op in place gives its tensor a node that is none of these.
_VIEWS = tuple(f"{name}Backward" for name in ("View", "ReshapeAlias", "Transpose", "Squeeze", "Unsqueeze"))
_KEPT = object()  # stands for the next of the tensors that go with an outline


class _Recipe:
    """It holds none of the `count` tensors that it needs, so that gradient checkpointing can free them."""

    def __init__(self, function: Callable[..., Any], outline: list[object], count: int) -> None:
        self._function, self._outline, self._count = function, outline, count
        self._readers = 0
        self._result: Tensor | None = None

    def expect_reader(self) -> None:
        self._readers += 1
        if self._readers == 1:
            _expect_reader(self._outline)

    def read(self, tensors: Iterator[Tensor]) -> Tensor:
        """The first reader computes the result, and the last one frees it."""
        own, result = list(islice(tensors, self._count)), self._result
        if result is None:
            results = self._function(*put_together(self._outline, own))
            result = results if isinstance(results, Tensor) else results[0]
        self._readers -= 1
        self._result = result if self._readers > 0 else None
        return result


class _View(NamedTuple):
    recipe: _Recipe
    shape: torch.Size
    strides: tuple[int, ...]


_recipes: ContextVar[dict[object, tuple[_Recipe, list[Tensor]]] | None] = ContextVar("recipes", default=None)


@contextmanager
def recomputing() -> Iterator[None]:
    """No recipe reaches back beyond the outermost of these."""
    token = _recipes.set({} if (recipes := _recipes.get()) is None else recipes)
    try:
        yield
    finally:
        _recipes.reset(token)


def note_recipe(node: object, function: Callable[..., Any], arguments: Sequence[object]) -> None:
    """The first result of `function(*arguments)` has this `grad_fn`, and begins its storage."""
    if node is not None and (recipes := _recipes.get()) is not None:
        outline, tensors = _outline(arguments)
        recipes[node] = _Recipe(function, outline, len(tensors)), tensors


def _recipe_of(tensor: Tensor) -> tuple[_Recipe, list[Tensor]] | None:
    if torch.compiler.is_compiling() or not (recipes := _recipes.get()):
        return None
    node: Any = tensor.grad_fn
    while type(node).__name__.startswith(_VIEWS):
        node = node.next_functions[0][0]
    return recipes.get(node)


def _outline(values: Iterable[object]) -> tuple[list[object], list[Tensor]]:
    outline: list[object] = []
    tensors: list[Tensor] = []
    for value in values:
        if not isinstance(value, Tensor):
            outline.append(value)
        elif found := _recipe_of(value):
            outline.append(_View(found[0], value.shape, value.stride()))
            tensors += found[1]
        else:
            outline.append(_KEPT)
            tensors.append(value)
    return outline, tensors


def _expect_reader(outline: list[object]) -> None:
    for entry in outline:
        if isinstance(entry, _View):
            entry.recipe.expect_reader()


def take_apart(values: Iterable[object]) -> tuple[list[object], list[Tensor]]:
    """An outline without tensors, and the tensors from which `put_together` makes `values` again."""
    outline, tensors = _outline(values)
    _expect_reader(outline)
    return outline, tensors


def put_together(outline: list[object], tensors: Iterable[Tensor]) -> list[Any]:
    rest = iter(tensors)

    def value_of(entry: object) -> object:
        if isinstance(entry, _View):
            return entry.recipe.read(rest).as_strided(entry.shape, entry.strides)
        return next(rest) if entry is _KEPT else entry

    return list(map(value_of, outline))
