"""An indexer's scores. Each family spells one formula in its own way, so they stay deferred through its ops."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kt_kernel.ops.dense._deferred import Deferred, Values
from kt_kernel.ops.dense._indexer import select_keys
from kt_kernel.ops.dense._threads import Threads


@dataclass(frozen=True)
class Formula:
    """The products of queries and keys, perhaps rectified, times the weights, and perhaps summed over the heads."""

    queries: Tensor  # [batch, length, heads, width]
    keys: Tensor  # [batch, keys, width]
    weights: Tensor  # [batch, length, heads]; positive until the products are rectified
    is_rectified: bool = False
    is_summed: bool = False

    def values(self, shape: tuple[int, ...]) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            scores = self.queries @ self.keys.mT[:, None]
        scores = (scores.relu_() if self.is_rectified else scores) * self.weights[..., None]
        return (scores.sum(2) if self.is_summed else scores).view(shape)

    def select(self, threads: Threads, spans: Tensor, budget: int) -> Tensor:
        """The lists are no longer than the longest span."""
        spans = spans.clamp(max=self.keys.shape[1]).expand(len(self.keys), -1, -1)
        longest = max(int(spans.diff().max()), 1)
        return select_keys(self.queries, self.keys, self.weights, spans, min(budget, longest), threads)


class _Scores(Deferred):
    formula: Formula


def formula_of(value: object) -> Formula | None:
    """None also once the scores have been read, and so perhaps changed."""
    return value.formula if isinstance(value, _Scores) and value.contents.cached is None else None


def _is_fp32(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype == torch.float32 and value.dim() == 4


def _after_product(left: Any, right: Any) -> tuple[tuple[int, ...], Formula] | None:
    if not (_is_fp32(left) and _is_fp32(right)) or isinstance(left, _Scores) or right.numel() == 0:
        return None
    if not isinstance(right, _Scores) and right.shape[:3] == (len(left), 1, left.shape[3]):
        return (*left.shape[:3], right.shape[3]), Formula(left, right[:, 0].mT, left.new_ones(left.shape[:3]))
    formula = formula_of(right)
    if formula and formula.is_rectified and not formula.is_summed and left[:, :, 0].shape == right.shape[:3]:
        summed = replace(formula, weights=formula.weights * left[:, :, 0], is_summed=True)
        return ((*left.shape[:3], right.shape[3]), summed) if left.shape[2] == 1 else None
    return None


def _after(func: object, scores: Any, *operands: Any) -> tuple[tuple[int, ...], Formula] | None:
    """The shape and the formula of a function's result. None if it needs values."""
    if func is torch.matmul:
        return _after_product(scores, *operands)
    if (formula := formula_of(scores)) is None:
        return None
    shape, operand = tuple(scores.shape), operands[0] if len(operands) == 1 else None
    if func in (Tensor.mul, Tensor.div) and isinstance(operand, int | float) and operand > 0:
        return shape, replace(formula, weights=formula.weights * (operand if func is Tensor.mul else 1 / operand))
    if func in (F.relu, Tensor.relu) and not formula.is_rectified and not any(operands):
        return shape, replace(formula, is_rectified=True)
    drops_heads = len(shape) == 4 and isinstance(operand, int) and operand in (2, -2)
    if formula.is_summed:
        return ((*shape[:2], shape[3]), formula) if func is Tensor.squeeze and drops_heads else None
    if func is Tensor.sum and drops_heads and formula.is_rectified:
        return (*shape[:2], shape[3]), replace(formula, is_summed=True)
    if func is Tensor.mul and formula.is_rectified and _is_fp32(operand) and operands[0].shape == (*shape[:3], 1):
        return shape, replace(formula, weights=formula.weights * operands[0][..., 0])
    return None


class DeferringScores(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        outline = _after(func, *args, *kwargs.values()) if args and kwargs.keys() <= {"dim", "inplace"} else None
        if outline is None:
            return func(*args, **kwargs)
        shape, formula = outline
        scores = _Scores(shape, torch.float32, Values(partial(formula.values, shape)))
        scores.formula = formula
        return scores
