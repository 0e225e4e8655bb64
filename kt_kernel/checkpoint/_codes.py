"""Matrices whose weights are (code - zero point) x scale, with a scale for each group: most schemes come to this."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kt_kernel.checkpoint._quantised import Quantised, Storer
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.ops._formats import CODE_VALUES, WeightFormat
from kt_kernel.ops._store import PackedWeights

FLOAT_SCALES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def bytes_down_columns(words: Tensor) -> Tensor:
    """A row of bytes for each column."""
    return words.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def read_groups(g_idx: StoredTensor, count: int) -> Tensor:
    groups = g_idx.read().long()
    if groups.min() < 0 or groups.max() >= count:
        raise ValueError(f"{g_idx} names a group outside the {count} that there are scales for")
    return groups


@dataclass(frozen=True)
class Codes:
    """One `[out, in]` matrix, as `PackedExperts.store_codes` takes it.

    `group_of_input` is for groups that are not runs, and `factor` is NVFP4's second scale. Only `decode` takes zero
    points for 8-bit codes.
    """

    weight_format: WeightFormat
    inputs: int
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    group_of_input: Tensor | None = None
    factor: Tensor | None = None

    def select(self, rows: slice, group_rows: int) -> "Codes":
        """Some rows, in groups of `group_rows`, none of which may span two of the present groups."""
        own = self.weight_format.group_rows
        groups = rows if own == 1 else torch.arange(len(self.codes))[rows][::group_rows] // own
        return replace(
            self,
            weight_format=replace(self.weight_format, group_rows=group_rows),
            codes=self.codes[rows],
            scales=self.scales[groups],
            zero_points=None if self.zero_points is None else self.zero_points[groups],
        )

    def decode(self, dtype: torch.dtype) -> Tensor:
        """Goes a few rows at a time, so that little but the result is in memory."""
        result = torch.empty(len(self.codes), self.inputs, dtype=dtype, device="cpu")
        step = 1 + (1 << 20) // self.inputs
        for first in range(0, len(result), step):
            result[first : first + step] = self.select(slice(first, first + step), 1)._values()
        return result

    def _spread(self, per_group: Tensor) -> Tensor:
        if self.group_of_input is not None:
            return per_group[:, self.group_of_input]
        return per_group.repeat_interleave(self.weight_format.group_columns or self.inputs, 1)[:, : self.inputs]

    def _values(self) -> Tensor:
        scales = self.scales.float()
        if self.weight_format.scale_type == "e8m0":
            scales = (self.scales.int() << 23).view(torch.float32)
        if self.factor is not None:
            scales = scales * self.factor
        if self.weight_format.bits == 8:
            values = self.codes.view(torch.int8 if self.weight_format.name == "int8" else torch.float8_e4m3fn).float()
        elif self.weight_format.name == "int4":
            values = nibbles(self.codes)[:, : self.inputs].float() - 8 * (self.zero_points is None)
        else:
            values = torch.tensor(CODE_VALUES[self.weight_format.name], dtype=torch.float32)[nibbles(self.codes).int()]
        if self.zero_points is not None:
            values -= self._spread(self.zero_points)
        return values * self._spread(scales)


@dataclass(frozen=True)
class Grouped(Quantised):
    weight_format: WeightFormat
    shape: tuple[int, ...]
    codes: StoredTensor
    scales: StoredTensor

    @abstractmethod
    def read(self, index: int | None) -> Codes: ...

    def __str__(self) -> str:
        return f"{self.codes} with {self.scales.name}"

    def format_of(self, rows: slice) -> WeightFormat:
        """Rows that do not keep their groups take a scale each."""
        first, _, step = rows.indices(self.shape[-2])
        group = self.weight_format.group_rows
        whole = group >= self.shape[-2] or (step == 1 and first % group == 0)
        return self.weight_format if whole else replace(self.weight_format, group_rows=1)

    def values(self, index: int | None, dtype: torch.dtype) -> Tensor:
        return self.read(index).decode(dtype)

    def storer(self, index: int | None, rows: slice, experts: PackedWeights, slot: int, projection: str) -> Storer:
        wanted, own = experts.weight_format.of(projection), self.format_of(rows)
        if not own.quantised or wanted not in (own, replace(own, group_rows=1)):
            return None
        return partial(self._store, index, rows, experts, slot, projection)

    def _store(self, index: int | None, rows: slice, experts: PackedWeights, slot: int, projection: str) -> None:
        part = self.read(index).select(rows, experts.weight_format.of(projection).group_rows)
        experts.store_codes(
            slot,
            projection,
            part.codes,
            part.scales,
            part.zero_points,
            factors=part.factor,
            column_groups=part.group_of_input,
        )
