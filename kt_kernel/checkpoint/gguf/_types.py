"""GGUF's types: the packed format that holds each one's own values, and how its rows get there."""

import functools

import gguf
import numpy
import torch
from torch import Tensor

from kt_kernel.checkpoint._codes import Codes
from kt_kernel.ops._formats import WeightFormat
from kt_kernel.ops._packed import PackedExperts, Projection

FLOAT_TYPES = ("F32", "BF16", "F16")
# The code, the type of scale, and the inputs that share a scale.
QUANTISED_TYPES = {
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


def packed_format(kind: str) -> WeightFormat:
    if kind in FLOAT_TYPES:
        return WeightFormat()
    code, scale_type, group = QUANTISED_TYPES[kind]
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


def decode_rows(kind: str, rows: Tensor, factor: float = 1) -> Tensor:
    """The FP32 values of `[out, bytes]` of a quantised tensor. Only NVFP4 has a `factor`."""
    if kind == "NVFP4":
        return _nvfp4_codes(rows, factor).decode(torch.float32)
    with numpy.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))


def store_rows(
    experts: PackedExperts, slot: int, projection: Projection, kind: str, rows: Tensor, factor: float = 1
) -> None:
    """Packs the same as they are. The projection must have the type's `packed_format`."""
    if kind == "NVFP4":
        codes = _nvfp4_codes(rows, factor)
        experts.store_codes(slot, projection, codes.codes, codes.scales, factors=codes.factor)
    else:
        experts.store_gguf(slot, projection, rows, _codebook(kind))
