"""A tensor of each of GGUF's types: its values, the packed format that holds them, and how its rows get there."""

import functools
import math
from dataclasses import dataclass, replace

import gguf
import numpy
import torch
from torch import Tensor

from kt_kernel.base._blocks import Extent
from kt_kernel.checkpoint._codes import Codes
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.ops._formats import WeightFormat
from kt_kernel.ops._store import PackedWeights

FLOAT_TYPES = ("F32", "BF16", "F16")
# The code, the type of scale, and the inputs that share a scale.
_QUANTISED_TYPES = {
    "Q8_0": ("int8", "float16", 32),
    "Q6_K": ("int6", "int8", 16),
    "Q5_K": ("int5", "uint8_pair", 32),
    "Q5_1": ("int5", "float16_pair", 32),
    "Q5_0": ("int5", "float16", 32),
    "Q4_K": ("int4", "uint8_pair", 32),
    "Q4_1": ("int4", "float16_pair", 32),
    "Q4_0": ("int4", "float16", 32),
    "IQ4_NL": ("iq4", "float16", 32),
    "IQ4_XS": ("iq4", "int8", 32),
    "NVFP4": ("nvfp4", "e4m3", 16),
    "MXFP4": ("mxfp4", "e8m0", 32),
    "Q3_K": ("int3", "int8", 16),
    "IQ3_S": ("iq3_s", "odd4", 32),
    "IQ3_XXS": ("iq3_xxs", "odd4", 32),
    "Q2_K": ("int2", "uint4_pair", 16),
    "IQ2_S": ("iq2", "odd4", 16),
    "IQ2_XS": ("iq2", "odd4", 16),
    "IQ2_XXS": ("iq2", "odd4", 32),
    "TQ2_0": ("int2", "int8", 32),
    "TQ1_0": ("int2", "int8", 32),
    "IQ1_M": ("int2", "signed_odd4", 8),
    "IQ1_S": ("int2", "signed_odd4", 32),
}


@functools.cache
def packed_format(kind: str) -> WeightFormat:
    if kind in FLOAT_TYPES:
        return WeightFormat()
    code, scale_type, group = _QUANTISED_TYPES[kind]
    return WeightFormat(code, scale_type, 1, group)


@functools.cache
def _codebook(kind: str) -> Tensor | None:
    """With each value replaced by its rank among the distinct ones."""
    package = getattr(gguf.quants, kind)
    package.init_grid()
    if package.grid is None:
        return None
    return torch.from_numpy(numpy.searchsorted(package.grid_map, package.grid[0, 0]).astype(numpy.uint8))


def _nvfp4_codes(rows: Tensor, factor: float) -> Codes:
    """A block is four scales, then eight bytes for each: first their low nibbles, then their high ones."""
    blocks = rows.view(len(rows), -1, 36)
    scales = blocks[..., :4].flatten(1)
    scales = (scales & 0x7F).masked_fill(scales == 0x7F, 0)  # They have no sign, and this one stands for zero.
    even, odd = blocks[..., 4:].reshape(len(rows), -1, 4, 2).unbind(-1)
    codes = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -1).flatten(1)
    factors = torch.tensor(factor, dtype=torch.float32, device="cpu")
    return Codes(packed_format("NVFP4"), 2 * codes.shape[1], codes, scales.view(torch.float8_e4m3fn), factor=factors)


def store_rows(experts: PackedWeights, slot: int, projection: str, kind: str, rows: Tensor, factor: float = 1) -> None:
    """Packs the same as they are. The projection must have the type's `packed_format`."""
    if kind == "NVFP4":
        codes = _nvfp4_codes(rows, factor)
        experts.store_codes(slot, projection, codes.codes, codes.scales, factors=codes.factor)
    else:
        experts.store_gguf(slot, projection, rows, _codebook(kind))


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """`dtype_code` is the GGUF type, and `shape` is in PyTorch's order. All dimensions but the last count as rows."""

    factors: "GgufTensor | None" = None  # NVFP4's second scale, for each matrix

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def block_weights(self) -> int:
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.dtype_code]][0]

    def require_readable(self) -> None:
        if self.dtype_code not in (types := (*FLOAT_TYPES, *_QUANTISED_TYPES)):
            raise ValueError(f"{self} has the type {self.dtype_code}, and only these can be read: {', '.join(types)}")

    def _rows(self, rows: range) -> StoredTensor:
        size = self.nbytes // self.num_rows
        place = (len(rows), size), self.offset + rows.start * size, len(rows) * size
        return StoredTensor(self.file, self.name, "U8", *place, stamp=self.stamp)

    def row_bytes(self, rows: range) -> Tensor:
        return self._rows(rows).read()

    def row_extents(self, rows: range) -> list[Extent]:
        """What is read for these rows and their `factor`."""
        return self._rows(rows).extents() + (self.factors.extents() if self.factors else [])

    def factor(self, row: int) -> float:
        """Of the matrix that has this row."""
        if self.factors is None:
            return 1
        factors = self.factors.values(range(1), torch.float32)[0]
        return float(factors[row * len(factors) // self.num_rows])

    def store(self, rows: range, experts: PackedWeights, slot: int, projection: str) -> None:
        """Packs these rows as one matrix."""
        store_rows(experts, slot, projection, self.dtype_code, self.row_bytes(rows), self.factor(rows.start))

    def decode(self, rows: Tensor, factor: float) -> Tensor:
        if self.dtype_code in FLOAT_TYPES:
            return rows.view(self.dtype)
        if self.dtype_code == "NVFP4":
            return _nvfp4_codes(rows, factor).decode(torch.float32)
        with numpy.errstate(all="ignore"):
            return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[self.dtype_code]))

    def values(self, rows: range, dtype: torch.dtype) -> Tensor:
        """Goes a few rows at a time, so that little but the result is in memory. They must share their `factor`."""
        result = torch.empty(len(rows), self.shape[-1], dtype=dtype, device="cpu")
        step, factor = 1 + (1 << 20) // self.shape[-1], self.factor(rows.start)
        for first in range(0, len(rows), step):
            data, part = self.row_bytes(rows[first : first + step]), result[first : first + step]
            part.copy_(self.decode(data, factor))
            if not all(extreme.isfinite() for extreme in part.aminmax()):
                raise ValueError(f"{self} has a value or a scale that is not finite in {dtype}")
        return result


def with_factors(tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Each NVFP4 `.weight` takes its `.scale` along. Its `.input_scale` is for activations, which we do not round."""
    joined = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype_code != "NVFP4" or not name.endswith(".weight"):
            continue
        stem = name.removesuffix(".weight")
        joined.pop(f"{stem}.input_scale", None)
        if factors := joined.pop(f"{stem}.scale", None):
            factors.require_readable()
            shape = tensor.shape[:1] if stem.endswith("_exps") else (1,)
            if factors.shape != shape:
                raise ValueError(f"{factors} has the shape {list(factors.shape)}, where {name} calls for {list(shape)}")
            joined[name] = replace(tensor, factors=factors)
    return joined
