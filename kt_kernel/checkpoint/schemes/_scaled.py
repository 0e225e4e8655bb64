"""The storage that FP8, MXFP4, compressed-tensors and ModelOpt share: rows of codes, and a grid of scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kt_kernel.checkpoint._codes import FLOAT_SCALES, Codes, Grouped, bytes_down_columns, nibbles, read_groups
from kt_kernel.checkpoint._quantised import Parts, Quantised, Scheme, UnknownSchemeError, refuse_others, require
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.ops._formats import SCALE_DTYPES, WeightFormat

# More than any matrix has, so a group of this size spans its dimension.
WHOLE = 1 << 17

# The suffixes and dtypes of the tensors that can hold each code.
_HOLDERS = {
    "fp8": {("", "F8_E4M3")},
    "int8": {("", "I8"), ("_packed", "I32")},
    "int4": {("_packed", "I32")},
    "mxfp4": {("", "I8"), ("_packed", "U8"), ("_blocks", "U8")},
    "nvfp4": {("", "U8"), ("_packed", "U8")},
}
_SCALE_SUFFIXES = ("_scale_inv", "_scales", "_scale")
_SCALE_TYPES = FLOAT_SCALES | {"U8": "e8m0", "F8_E8M0": "e8m0"}


@dataclass(frozen=True)
class Encoding:
    """A code, and the rows and columns of an `[out, in]` matrix that share a scale.

    NVFP4 has one more scale for the whole matrix, whose suffix is `second_scale`. `reordered` groups are not runs.
    """

    code: str
    rows: int = 1
    columns: int = WHOLE
    zero_points: bool = False
    second_scale: str = ""
    reordered: bool = False

    def __post_init__(self) -> None:
        if self.rows < 1 or self.columns < 1 or self.columns % 8:
            raise UnknownSchemeError(f"groups of {self.rows} x {self.columns} weights")


@dataclass(frozen=True)
class _Scaled(Grouped):
    transposed: bool
    zero_points: StoredTensor | None = None
    second_scale: StoredTensor | None = None
    g_idx: StoredTensor | None = None

    def _read_factor(self, index: int | None) -> torch.Tensor | None:
        if self.second_scale is None:
            return None
        second = self.second_scale.read().float().flatten()
        second = second[(index or 0) % len(second)]
        # compressed-tensors stores the reciprocal of what ModelOpt does.
        return 1 / second if self.second_scale.name.endswith("_global_scale") else second

    def read(self, index: int | None) -> Codes:
        outputs, inputs = self.shape[-2:]
        groups = self.weight_format.groups(outputs, inputs)
        codes, scales = self.codes.read(index).view(torch.uint8).flatten(1), self.scales.read(index)
        scales = scales.view(SCALE_DTYPES[self.weight_format.scale_type])
        codes, scales = (
            (codes.T, scales.reshape(groups[::-1]).T) if self.transposed else (codes, scales.reshape(groups))
        )
        codes = codes[:, : -(-inputs * self.weight_format.bits // 8)]
        if self.weight_format.name == "int8" and self.codes.dtype_code == "I32":
            codes = codes ^ 0x80  # packed codes are offset to be unsigned
        zero_points = None
        if self.zero_points is not None:  # packed like the codes, but down each column
            zero_points = nibbles(bytes_down_columns(self.zero_points.read(index))).T[:outputs]
        order = None if self.g_idx is None else read_groups(self.g_idx, groups[1])
        return Codes(self.weight_format, inputs, codes, scales, zero_points, order, self._read_factor(index))


def _matrix_shape(parts: Parts, codes: StoredTensor, code: str, transposed: bool) -> tuple[int, ...] | None:
    """Of the weights, if the tensor holds this code."""
    shape = (*codes.shape[:-2], math.prod(codes.shape[-2:])) if codes is parts.get("_blocks") else codes.shape
    per_element = codes.dtype.itemsize * (1 if code.endswith("8") else 2)
    if len(shape) not in (2, 3) or (transposed and per_element > 1):
        return None
    if transposed:
        return (*shape[:-2], shape[-1], shape[-2])
    inputs = int(parts["_shape"].read().flatten()[-1]) if "_shape" in parts else shape[-1] * per_element
    return (*shape[:-1], inputs) if -(-inputs // per_element) == shape[-1] else None


def _weight_format(encoding: Encoding, scales: StoredTensor) -> WeightFormat | None:
    columns = 0 if encoding.columns == WHOLE else encoding.columns
    if encoding.code == "nvfp4":
        return WeightFormat("nvfp4", "e4m3", 1, columns) if scales.dtype_code == "F8_E4M3" else None
    scale_type = _SCALE_TYPES.get(scales.dtype_code)
    if scale_type is None or (encoding.code == "mxfp4" and scale_type != "e8m0"):
        return None
    if encoding.rows > 1 and encoding.code.endswith("4"):
        return None
    return WeightFormat(encoding.code, scale_type, encoding.rows, columns, encoding.zero_points, encoding.reordered)


def _fit(
    parts: Parts, codes: StoredTensor, scales: StoredTensor, encoding: Encoding, transposed: bool
) -> _Scaled | None:
    shape, weight_format = _matrix_shape(parts, codes, encoding.code, transposed), _weight_format(encoding, scales)
    if shape is None or weight_format is None:
        return None
    groups = weight_format.groups(*shape[-2:])
    wanted = (*shape[:-2], *(groups[::-1] if transposed else groups))
    # Writers differ on whether a dimension of one is kept.
    squeezed = [*filter((1).__ne__, scales.shape)] == [*filter((1).__ne__, wanted)]
    if scales.shape != wanted and (weight_format.group_columns or not squeezed):
        return None
    return _Scaled(weight_format, shape, codes, scales, transposed)


def _completed(found: _Scaled, name: str, parts: Parts, encoding: Encoding) -> _Scaled:
    """With the further tensors that the encoding calls for."""

    def part(suffix: str) -> StoredTensor:
        if suffix not in parts:
            raise ValueError(f"{found.codes.file.parent} lacks {name}{suffix}")
        return parts[suffix]

    *stack, outputs, inputs = found.shape
    if encoding.zero_points:
        shape = (*stack, -(-outputs // 8), found.weight_format.groups(outputs, inputs)[1])
        found = replace(found, zero_points=require(part("_zero_point"), ("I32",), shape))
    elif (stored := parts.get("_zero_point")) is not None and stored.read().float().any():
        raise ValueError(f"{stored} holds zero points, but the quantization_config says that there are none")
    if encoding.second_scale:
        second = part(encoding.second_scale)
        shape = second.shape if math.prod(second.shape) in (1, math.prod(stack)) else (*stack,)
        found = replace(found, second_scale=require(second, (*FLOAT_SCALES,), shape))
    if encoding.reordered:
        found = replace(found, g_idx=require(part("_g_idx"), ("I32", "I64"), (inputs,)))
    return found


class ScaledScheme(Scheme):
    def __init__(self, *encodings: Encoding) -> None:
        self.all = list(encodings)

    def encodings(self, module: str) -> Sequence[Encoding]:
        """What the config declares for this module; several, where it leaves the choice open."""
        return self.all

    def read(self, name: str, parts: Parts, suffix: str, transposed: bool) -> Quantised:
        codes, declared = parts[suffix], self.encodings(name.removesuffix(".weight"))
        encodings = [encoding for encoding in declared if (suffix, codes.dtype_code) in _HOLDERS[encoding.code]]
        if not encodings:
            raise ValueError(
                f"{codes} has the dtype {codes.dtype_code}, which the quantization_config does not explain"
            )
        scale_suffix = next((suffix for suffix in _SCALE_SUFFIXES if suffix in parts), None)
        if scale_suffix is None:
            usual = f"{name}_scales" if suffix == "_blocks" else f"{name}_scale_inv or {name}_scale"
            raise ValueError(f"{codes} has no scales: the checkpoint lacks {usual}")
        scales = parts[scale_suffix]
        for encoding in sorted(encodings, key=lambda encoding: encoding.zero_points != ("_zero_point" in parts)):
            if found := _fit(parts, codes, scales, encoding, transposed and not suffix):
                known = {suffix, scale_suffix, "_zero_point", "_shape", encoding.second_scale or suffix}
                refuse_others(parts, known | ({"_g_idx"} if encoding.reordered else set()))
                return _completed(found, name, parts, encoding)
        raise ValueError(
            f"{scales} is {scales.dtype_code} {list(scales.shape)}, which under the quantization_config does not fit "
            f"{codes.name}, {codes.dtype_code} {list(codes.shape)}"
        )
