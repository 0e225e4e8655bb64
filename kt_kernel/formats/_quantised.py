"""Quantised tensors of a checkpoint: their codes and scales as published, or their values."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kt_kernel.formats._schemes import WHOLE, Encoding, Scheme
from kt_kernel.formats._shards import StoredTensor
from kt_kernel.ops._formats import SCALE_DTYPES, WeightFormat
from kt_kernel.ops._packed import PackedExperts, Projection

# The tensors of one matrix, or of a stack of matrices, by the suffix that each adds to its name.
Parts = Mapping[str, StoredTensor]

# The codes that a tensor of this suffix and dtype can hold.
_CODES = {
    ("", "F8_E4M3"): ("fp8",),
    ("", "I8"): ("int8", "mxfp4"),
    ("_packed", "I32"): ("int4", "int8"),
    ("_packed", "U8"): ("mxfp4",),
    ("_blocks", "U8"): ("mxfp4",),
}
_CODE_SUFFIXES = ("_packed", "_blocks", "")
_SCALE_SUFFIXES = ("_scale_inv", "_scales", "_scale")
_SCALE_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "U8": "e8m0", "F8_E8M0": "e8m0"}
_COMPANION = re.compile(r"(.*?)(_packed|_blocks|_scale_inv|_scales?|_zero_point|_shape|_g_idx|_global_scale)")
# Activations are never quantised, so their scales have no use.
_OF_ACTIVATIONS = re.compile(r".*(input_scale(_ub)?|input_zero_point|activation_scale|\.[kv]_scale)")
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


@dataclass(frozen=True)
class Codes:
    """One `[out, in]` matrix, as `PackedExperts.store_codes` takes it."""

    weight_format: WeightFormat
    inputs: int
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None

    def select(self, rows: slice, group_rows: int) -> "Codes":
        """Some rows, in groups of `group_rows`, none of which may span two of the present groups."""
        own = self.weight_format.group_rows
        groups = rows if own == 1 else torch.arange(len(self.codes))[rows][::group_rows] // own
        zero_points = None if self.zero_points is None else self.zero_points[groups]
        weight_format = replace(self.weight_format, group_rows=group_rows)
        return Codes(weight_format, self.inputs, self.codes[rows], self.scales[groups], zero_points)

    def decode(self, dtype: torch.dtype) -> Tensor:
        """Goes a few rows at a time, so that little but the result is in memory."""
        result = torch.empty(len(self.codes), self.inputs, dtype=dtype, device="cpu")
        step = 1 + (1 << 20) // self.inputs
        for first in range(0, len(result), step):
            result[first : first + step] = self.select(slice(first, first + step), 1)._values()
        return result

    def _values(self) -> Tensor:
        def spread(per_group: Tensor) -> Tensor:
            return per_group.repeat_interleave(self.weight_format.group_columns or self.inputs, 1)[:, : self.inputs]

        scales = self.scales.float()
        if self.weight_format.scale_type == "e8m0":
            scales = (self.scales.int() << 23).view(torch.float32)
        if self.weight_format.bits == 8:
            values = self.codes.view(torch.int8 if self.weight_format.name == "int8" else torch.float8_e4m3fn).float()
        elif self.weight_format.name == "int4":
            zero_points = 8 if self.zero_points is None else spread(self.zero_points)
            values = _nibbles(self.codes)[:, : self.inputs].float() - zero_points
        else:
            table = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], dtype=torch.float32)
            values = table[_nibbles(self.codes).int()]
        return values * spread(scales)


@dataclass(frozen=True)
class Quantised:
    """A checked matrix or stack. `shape` ends in (out, in), also where the tensors are `transposed`."""

    weight_format: WeightFormat
    shape: tuple[int, ...]
    transposed: bool
    codes: StoredTensor
    scales: StoredTensor
    zero_points: StoredTensor | None

    def __str__(self) -> str:
        return f"{self.codes} with {self.scales.name}"

    def format_of(self, rows: slice) -> WeightFormat:
        """Rows that do not keep their groups take a scale each."""
        first, _, step = rows.indices(self.shape[-2])
        group = self.weight_format.group_rows
        whole = group >= self.shape[-2] or (step == 1 and first % group == 0)
        return self.weight_format if whole else replace(self.weight_format, group_rows=1)

    def store(self, index: int | None, rows: slice, experts: PackedExperts, slot: int, projection: Projection) -> None:
        wanted, own = experts.weight_format, self.format_of(rows)
        if wanted in (own, replace(own, group_rows=1)):
            part = self.read(index).select(rows, wanted.group_rows)
            experts.store_codes(slot, projection, part.codes, part.scales, part.zero_points)
            return
        if wanted.quantised:
            warnings.warn(f"requantising experts from {own} to {wanted}; the errors of both add up", stacklevel=1)
        experts.store(slot, projection, self.read(index).select(rows, 1).decode(torch.bfloat16))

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
            words = self.zero_points.read(index).T.clone(memory_format=torch.contiguous_format)
            zero_points = _nibbles(words.view(torch.uint8)).T[:outputs]
        return Codes(self.weight_format, inputs, codes, scales, zero_points)


def is_quantised(parts: Parts) -> bool:
    weights = parts.get("")
    if weights is None or not weights.dtype.is_floating_point or weights.dtype.itemsize < 2:
        return any(suffix in parts for suffix in _CODE_SUFFIXES)
    return False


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


def _fit(
    parts: Parts, codes: StoredTensor, scales: StoredTensor, encoding: Encoding, transposed: bool
) -> Quantised | None:
    shape = _matrix_shape(parts, codes, encoding.code, transposed)
    scale_type = _SCALE_TYPES.get(scales.dtype_code)
    if shape is None or scale_type is None or (encoding.code == "mxfp4" and scale_type != "e8m0"):
        return None
    if encoding.rows > 1 and encoding.code.endswith("4"):
        return None
    columns = 0 if encoding.columns == WHOLE else encoding.columns
    weight_format = WeightFormat(encoding.code, scale_type, encoding.rows, columns, encoding.zero_points)
    groups = weight_format.groups(*shape[-2:])
    wanted = (*shape[:-2], *(groups[::-1] if transposed else groups))
    # Writers differ on whether a dimension of one is kept.
    if scales.shape != wanted and (columns or [*filter((1).__ne__, scales.shape)] != [*filter((1).__ne__, wanted)]):
        return None
    zero_points = parts.get("_zero_point") if encoding.zero_points else None
    return Quantised(weight_format, shape, transposed, codes, scales, zero_points)


def _check_zero_points(name: str, found: Quantised, stored: StoredTensor | None) -> None:
    *stack, outputs, inputs = found.shape
    shape = (*stack, -(-outputs // 8), found.weight_format.groups(outputs, inputs)[1])
    if not found.weight_format.zero_points:
        if stored is not None and stored.read().float().any():
            raise ValueError(f"{stored} holds zero points, but the quantization_config says that there are none")
    elif stored is None:
        raise ValueError(f"{found.codes.file.parent} lacks {name}_zero_point")
    elif (stored.dtype_code, stored.shape) != ("I32", shape):
        raise ValueError(f"{stored} is {stored.dtype_code} {list(stored.shape)}, not I32 {list(shape)}")


def recognise(name: str, parts: Parts, scheme: Scheme, transposed: bool = False) -> Quantised:
    """`transposed` says how unpacked codes lie; packed ones always run along the inputs."""
    suffix = next(suffix for suffix in _CODE_SUFFIXES if suffix in parts)
    codes = parts[suffix]
    if not scheme:
        raise ValueError(f"{codes} is quantised, but config.json has no quantization_config that says how")
    encodings = [encoding for encoding in scheme if encoding.code in _CODES.get((suffix, codes.dtype_code), ())]
    if not encodings:
        raise ValueError(f"{codes} has the dtype {codes.dtype_code}, which the quantization_config does not explain")
    scale_suffix = next((suffix for suffix in _SCALE_SUFFIXES if suffix in parts), None)
    if scale_suffix is None:
        usual = f"{name}_scales" if suffix == "_blocks" else f"{name}_scale_inv or {name}_scale"
        raise ValueError(f"{codes} has no scales: the checkpoint lacks {usual}")
    for other in sorted(parts.keys() - {suffix, scale_suffix, "_zero_point", "_shape", "_bias"}):
        if not _OF_ACTIVATIONS.fullmatch(other):
            raise ValueError(f"{parts[other]} belongs to a quantisation scheme that cannot be read")
    scales = parts[scale_suffix]
    fits = [fit for encoding in encodings if (fit := _fit(parts, codes, scales, encoding, transposed and not suffix))]
    if not fits:
        raise ValueError(
            f"{scales} is {scales.dtype_code} {list(scales.shape)}, which under the quantization_config does not fit "
            f"{codes.name}, {codes.dtype_code} {list(codes.shape)}"
        )
    found = next((fit for fit in fits if fit.weight_format.zero_points == ("_zero_point" in parts)), fits[0])
    _check_zero_points(name, found, parts.get("_zero_point"))
    return found


@dataclass(frozen=True)
class _Decoded(StoredTensor):
    source: Quantised

    def read(self, index: int | None = None) -> Tensor:
        if index is None and len(self.shape) == 3:
            return torch.stack([self.read(index) for index in range(self.shape[0])])
        values = self.source.read(index).decode(self.dtype)
        if not all(extreme.isfinite() for extreme in values.aminmax()):
            raise ValueError(f"{self} has a value or a scale that is not finite in {self.dtype}")
        return values


def companion_name(name: str) -> str:
    """DeepSeek-V4 calls a weight's scales `.scale`."""
    return re.sub(r"\.scale$", ".weight_scale_inv", name)


def decoded(
    tensors: Mapping[str, StoredTensor], scheme: Scheme, dtype: torch.dtype, is_used: Callable[[str], object]
) -> dict[str, StoredTensor]:
    """`tensors`, with the codes and scales of each quantised one replaced by a tensor that reads as its values."""
    matrices: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        match = _COMPANION.fullmatch(companion_name(name))
        matrix, suffix = match.groups() if match else (name, "")
        matrices.setdefault(matrix, {})[suffix] = tensor
    code = {torch.bfloat16: "BF16", torch.float16: "F16"}.get(dtype, "F32")
    result: dict[str, StoredTensor] = {}
    for name, parts in matrices.items():
        is_weight = name.endswith(".weight") or any(part.dtype_code.startswith("F8") for part in parts.values())
        if is_weight and is_quantised(parts):
            if is_used(name):
                found = recognise(name, parts, scheme)
                nbytes = math.prod(found.shape) * max(dtype.itemsize, 2)
                result[name] = _Decoded(found.codes.file, name, code, found.shape, 0, nbytes, found)
            continue
        for suffix, tensor in parts.items():
            if is_weight and suffix and "" in parts and not is_used(tensor.name) and is_used(name):
                raise ValueError(f"{tensor} belongs to quantised weights, but {name} is {parts[''].dtype_code}")
            if not (scheme and _OF_ACTIVATIONS.fullmatch(tensor.name)) or is_used(tensor.name):
                result[tensor.name] = tensor
    return result
