"""The indexers of sparse attention, which run their stock `forward` without computing its scores.

The family's function that selects from the scores is recognised by what it computes, and our kernel does both steps.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kt_kernel.models._positions import setting
from kt_kernel.models.dense._forwards import Function, Names, reused_copy
from kt_kernel.models.dense._hooks import has_hooks
from kt_kernel.models.dense._masks import LEAST_QUERIES
from kt_kernel.models.dense._modules import KernelModule, product_dtype
from kt_kernel.models.dense._pooling import our_pooling
from kt_kernel.models.dense._rotary import our_rotary
from kt_kernel.models.dense._scores import DeferringScores, Formula, formula_of
from kt_kernel.ops._memory import tensors_in
from kt_kernel.ops.dense._threads import Threads

_SELECTING_FUNCTIONS = ("select_indexer_tokens", "select_compression_indices")
_LEAST_SKIPPED = 128  # Fewer tokens take no longer than the trial that would save them.


# `select(spans, budget)` gives the best candidates of each span. transformers numbers only the tokens that are no
# padding, and `attention_mask` has the count of those up to each position. A candidate is `group_size` such tokens.
Select = Callable[[Tensor, int], Tensor]


def _counts(attention_mask: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each query, the tokens before its example, and those up to itself. The count jumps at each packed example."""
    counts = torch.atleast_2d(attention_mask)[:, -(length + 1) :]
    steps = counts.diff()
    ends = counts[:, 1:].masked_fill(steps == 0, 0)
    return torch.where(steps > 1, ends - 1, 0).cummax(1).values.minimum(ends), ends


def _select_groups(
    select: Select, length: int, attention_mask: Tensor, budget: int, group_size: int, **_: object
) -> Tensor:
    """Attention sees each group as one compressed key."""
    ends = _counts(attention_mask, length)[1] // group_size
    return select(F.pad(ends[..., None], (1, 0)), budget)


def _select_tokens(
    select: Select,
    length: int,
    attention_mask: Tensor,
    budget: int,
    group_size: int = 1,
    include_tail: bool = True,
    **_: object,
) -> Tensor:
    """Attention sees the positions of each group's tokens, and with `include_tail` those of the unfinished group."""
    counts, (begins, ends) = torch.atleast_2d(attention_mask), _counts(attention_mask, length)
    groups = select(torch.stack([begins, ends], -1) // group_size, budget // group_size)
    if group_size == 1 and (counts == torch.arange(counts.shape[1], device="cpu")).all():
        return groups  # Without padding, a token's number is its position.
    numbers = torch.arange(-group_size, (counts.shape[1] // group_size + 1) * group_size, device="cpu")
    places = torch.searchsorted(counts, numbers.repeat(len(counts), 1), right=True) - 1 + counts[0, 0]
    # Each sequence's row begins with a group that stands for none.
    places = places.masked_fill(numbers < 0, -1).int().expand(len(groups), -1)
    firsts = torch.arange(len(groups), dtype=torch.int32, device="cpu") * (len(numbers) // group_size) + 1
    rows = (groups + firsts[:, None, None]).flatten()
    table = places.flatten() if group_size == 1 else places.reshape(-1, group_size)
    indices = table.index_select(0, rows).view(*groups.shape[:2], -1)
    if group_size == 1 or not include_tail:
        return indices
    tail = ends[..., None] // group_size * group_size + torch.arange(group_size - 1, device="cpu")
    tail = tail.masked_fill(tail >= ends[..., None], -1).expand(len(groups), -1, -1)
    return torch.cat([indices, places.gather(1, tail.flatten(1) + group_size).view_as(tail)], -1)


@functools.cache
def _ours_for(stock: Function) -> Function | None:
    length, parameters = 12, inspect.signature(stock).parameters
    scores = (torch.arange(length * 20, dtype=torch.float32, device="cpu") * 37 % 241 + 1).view(1, length, 20)
    identity, weights = (
        torch.eye(length, dtype=torch.float32, device="cpu")[None, :, None],
        scores.new_ones(1, length, 1),
    )
    select = partial(Formula(identity, scores.mT, weights).select, Threads(1))
    padded = torch.tensor([[-2, -1, 0, 0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9, 10]], device="cpu")
    packed = torch.tensor([-3, -2, -1, 0, 1, 2, 3, 4, 7, 8, 9, 10, 11, 12, 13, 14], device="cpu")
    options = {"group_size": 3} if "group_size" in parameters else {}

    def agrees(ours: Function, counts: Tensor, budget: int, **more: object) -> bool:
        lists = (
            stock(scores, counts, budget, **options, **more),
            ours(select, length, counts, budget, **options, **more),
        )
        return all({*a} - {-1} == {*b} - {-1} for a, b in zip(*(one[0].tolist() for one in lists), strict=True))

    tails = [{"include_tail": False}] * ("include_tail" in parameters)
    if all(
        agrees(_select_tokens, padded, 4, **tail) and agrees(_select_tokens, packed, 4, **tail) for tail in [{}, *tails]
    ):
        return _select_tokens
    return _select_groups if options and agrees(_select_groups, padded, 2) else None


class _Choice(NamedTuple):
    """A call of a selecting function, and its result."""

    ours: Function
    arguments: tuple[Any, ...]  # the counts and the budget
    options: dict[str, Any]
    lists: Tensor


_choices: ContextVar[list[_Choice] | None] = ContextVar("choices", default=None)


def _select(stock: Function, threads: Threads, scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    formula, ours = formula_of(scores), _ours_for(stock)
    if formula is None or ours is None or scores.dim() != 3 or len(args) != 2 or args[1] < kwargs.get("group_size", 1):
        return stock(scores, *args, **kwargs)
    lists: Tensor = ours(partial(formula.select, threads), scores.shape[1], *args, **kwargs)
    if (choices := _choices.get()) is not None:
        choices.append(_Choice(ours, args, kwargs, lists))
    return lists


class _NeedsScoresError(Exception):
    """Some query has more keys than the budget."""


def _select_all(threads: Threads, batch: int, spans: Tensor, budget: int) -> Tensor:
    if spans.diff().max() > budget:
        raise _NeedsScoresError
    weights = torch.zeros(batch, spans.shape[1], 1, device="cpu")
    keys = weights.new_zeros(batch, max(int(spans.max()), 1), 1)
    return Formula(weights[..., None], keys, weights).select(threads, spans, budget)


def _beginning(length: int, value: object) -> object:
    if isinstance(value, tuple):
        return tuple(_beginning(length, one) for one in value)
    return value[:, :LEAST_QUERIES] if isinstance(value, Tensor) and value.shape[1:2] == (length,) else value


def _our_functions(threads: Threads, names: Names) -> Names:
    selecting = {name: partial(_select, names[name], threads) for name in _SELECTING_FUNCTIONS if name in names}
    return our_rotary(threads, names) | our_pooling(threads, names) | selecting


@functools.cache
def _parameters_of(forward: Function) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class Indexer(KernelModule):
    part = "indexer"

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        if not type(module).__name__.endswith("Indexer"):
            return False
        forward = inspect.unwrap(type(module).forward)
        called = [name for name in _SELECTING_FUNCTIONS if name in forward.__code__.co_names]
        return any(_ours_for(forward.__globals__[name]) for name in called)

    def forward(self, *args: object, **kwargs: object) -> object:
        hidden_states = None if torch.compiler.is_compiling() else next(tensors_in((args, kwargs)))
        if (
            hidden_states is None
            or hidden_states.shape[1] < LEAST_QUERIES
            or product_dtype(hidden_states) != torch.bfloat16
        ):
            return super().forward(*args, **kwargs)
        lists = self._without_scores(len(hidden_states), hidden_states.shape[1], args, kwargs)
        return self._with_scores(*args, **kwargs) if lists is None else lists

    def _without_scores(self, batch: int, length: int, args: Sequence[object], kwargs: Names) -> Tensor | None:
        """Where no query has to drop a key, the layers need not run. A few tokens show how the family selects."""
        given = dict(zip(_parameters_of(self.stock_class.forward), args, strict=False)) | kwargs
        has_cache = any(given.get(name) is not None for name in ("cache", "past_key_values"))
        if length < _LEAST_SKIPPED or has_cache or not isinstance(counts := given.get("attention_mask"), Tensor):
            return None
        if any(has_hooks(part) for child in self.children() for part in child.modules()):
            return None
        trial = {name: _beginning(length, value) for name, value in given.items()}
        trial["attention_mask"] = torch.arange(LEAST_QUERIES + 1, device="cpu").repeat(batch, 1)
        choices: list[_Choice] = []
        with setting(_choices, choices):
            lists = self._with_scores(**trial)
        if len(choices) != 1 or choices[0].lists is not lists or choices[0].arguments[0] is not trial["attention_mask"]:
            return None
        ours, (_, budget), options, _ = choices[0]
        try:
            return ours(partial(_select_all, self.kernel_threads, batch), length, counts, budget, **options)
        except _NeedsScoresError:
            return None

    def _with_scores(self, *args: object, **kwargs: object) -> object:
        with torch.no_grad(), DeferringScores():  # A choice has no gradient.
            return reused_copy(self.stock_class.forward, _our_functions, self.kernel_threads)(self, *args, **kwargs)
