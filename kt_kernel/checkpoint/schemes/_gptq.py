"""`gptq`, as AutoGPTQ and GPTQModel pack it, and `awq`, in AutoAWQ's GEMM layout.

In both, `qzeros` has a stream of zero points along each row of `[groups, out * bits / 32]` words, and `scales` is
`[groups, out]`. GPTQ's `qweight` has a stream of codes down each column of `[in * bits / 32, out]`, and its `g_idx`
gives each input's group. AWQ's `qweight` is `[in, out / 8]`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_kernel.checkpoint._codes import FLOAT_SCALES, Codes, Grouped, bytes_down_columns, nibbles, read_groups
from kt_kernel.checkpoint._quantised import Parts, Quantised, Scheme, UnknownSchemeError, refuse_others, require
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.ops._formats import WeightFormat


def _group_columns(config: Mapping[str, Any]) -> int:
    """As `WeightFormat` has it."""
    size = config.get("group_size", 128)
    if size != -1 and (size < 1 or size % 8):
        raise UnknownSchemeError(f"groups of {size} weights")
    return max(size, 0)


def _fields(stream: Tensor, bits: int) -> Tensor:
    """A byte for each field of rows of bytes, the lowest bits first."""
    if bits >= 4:
        return stream if bits == 8 else nibbles(stream)
    first = torch.arange(stream.shape[1] * 8 // bits) * bits
    wide = pad(stream, (0, 1)).int()
    return ((wide[:, first // 8] | wide[:, first // 8 + 1] << 8) >> first % 8 & (1 << bits) - 1).to(torch.uint8)


@dataclass(frozen=True)
class _Settings:
    bits: int
    columns: int
    symmetric: bool = False
    reordered: bool = False
    zeros_less_one: bool = False
    is_awq: bool = False


def _settings(config: Mapping[str, Any]) -> _Settings:
    storage = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if storage not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise UnknownSchemeError(f"GPTQ in the format {'marlin' if storage.startswith('gptq') else storage!r}")
    if config.get("rotation"):
        raise UnknownSchemeError("rotated weights (rotation)")
    if config["bits"] not in (2, 3, 4, 8):
        raise UnknownSchemeError(f"{config['bits']}-bit GPTQ")
    columns = _group_columns(config)
    reordered = bool(columns and config.get("desc_act") and not config.get("static_groups"))
    return _Settings(config["bits"], columns, config.get("sym", True), reordered, storage == "gptq")


@dataclass(frozen=True)
class _Matrix(Grouped):
    settings: _Settings
    zero_points: StoredTensor
    g_idx: StoredTensor | None

    def format_of(self, rows: slice) -> WeightFormat:
        """No packed format has zero points for 8-bit codes."""
        return self.weight_format if self.settings.bits != 8 or self.settings.symmetric else WeightFormat()

    def _read_zero_points(self) -> Tensor:
        bits, words = self.settings.bits, self.zero_points.read()
        if self.settings.zeros_less_one and bits != 3:
            # Taken from whole words, so a zero point of 0 borrowed from its neighbour.
            words = (words.long() + 0xFFFFFFFF // ((1 << bits) - 1)).int()
        fields = _fields(words.view(torch.uint8), bits)[:, : self.shape[0]].T
        return (fields + 1) & 7 if self.settings.zeros_less_one and bits == 3 else fields

    def _read_order(self) -> Tensor | None:
        if self.g_idx is None:
            return None
        order, inputs = read_groups(self.g_idx, self.scales.shape[0]), self.shape[1]
        if self.settings.reordered:
            return order
        if not torch.equal(order, torch.arange(inputs) // (self.settings.columns or inputs)):
            raise ValueError(f"{self.g_idx} reorders the groups, but the quantization_config has no desc_act")
        return None

    def read(self, index: int | None) -> Codes:
        codes, zero_points = bytes_down_columns(self.codes.read()), self._read_zero_points()
        inputs, scales, order = self.shape[1], self.scales.read().T, self._read_order()
        if self.settings.bits == 8:  # to signed codes
            offsets = (zero_points ^ 0x80).view(torch.int8)
            if self.settings.symmetric and offsets.any():
                raise ValueError(f"{self.zero_points} holds zero points, but the quantization_config says sym")
            return Codes(self.weight_format, inputs, codes ^ 0x80, scales, offsets if offsets.any() else None, order)
        if self.settings.bits < 4:  # They fit in INT4.
            fields = _fields(codes, self.settings.bits)
            codes = fields[:, 0::2] | fields[:, 1::2] << 4
        return Codes(self.weight_format, inputs, codes, scales, zero_points, order)


class _AwqMatrix(_Matrix):
    def read(self, index: int | None) -> Codes:
        """A word holds eight outputs: from its lowest nibble up, the four even ones and then the four odd ones."""
        outputs, inputs = self.shape
        nibble_of_output = torch.arange(outputs).view(-1, 2, 4).mT.flatten()
        codes, zero_points = (nibbles(part.read().view(torch.uint8)) for part in (self.codes, self.zero_points))
        codes = (codes[0::2] | codes[1::2] << 4).T.contiguous()[nibble_of_output]
        return Codes(self.weight_format, inputs, codes, self.scales.read().T, zero_points.T[nibble_of_output])


class Gptq(Scheme):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.default = _settings(config)
        # GPTQModel's settings for the modules that match a pattern. One that begins with "-:" is not quantised.
        self.overrides = [
            (re.compile(pattern.removeprefix("+:")), _settings({**config, **changes}))
            for pattern, changes in (config.get("dynamic") or {}).items()
            if not pattern.startswith("-:")
        ]

    def read(self, name: str, parts: Parts, suffix: str, transposed: bool) -> Quantised:
        module = name.removesuffix(".weight")
        settings = next((settings for pattern, settings in self.overrides if pattern.match(module)), self.default)
        codes, bits, g_idx = parts[suffix], settings.bits, parts.get("_g_idx")
        if suffix != "_qweight" or len(codes.shape) != 2:
            raise ValueError(f"{codes} is not a qweight matrix, as the quantization_config calls for")
        for other in {"_scales", "_qzeros"} - parts.keys():
            raise ValueError(f"{codes.file.parent} lacks {module}.{other[1:]}")
        refuse_others(parts, {"_qweight", "_scales", "_qzeros"} | (set() if settings.is_awq else {"_g_idx"}))
        if settings.reordered and g_idx is None:
            raise ValueError(f"{codes.file.parent} lacks {module}.g_idx, which desc_act calls for")
        rows, words = codes.shape
        outputs, inputs = (8 * words, rows) if settings.is_awq else (words, rows * 32 // bits)
        groups = -(-inputs // (settings.columns or inputs))
        require(codes, ("I32",), (rows + rows % 2 if settings.is_awq else rows, words))
        scales = require(parts["_scales"], (*FLOAT_SCALES,), (groups, outputs))
        zero_points = require(parts["_qzeros"], ("I32",), (groups, -(-outputs * bits // 32)))
        if g_idx is not None:
            require(g_idx, ("I32", "I64"), (inputs,))
        code, scale_type = "int8" if bits == 8 else "int4", FLOAT_SCALES[scales.dtype_code]
        weight_format = WeightFormat(code, scale_type, 1, settings.columns, bits != 8, settings.reordered)
        matrix = _AwqMatrix if settings.is_awq else _Matrix
        return matrix(weight_format, (outputs, inputs), codes, scales, settings, zero_points, g_idx)


class Awq(Gptq):
    def __init__(self, config: Mapping[str, Any]) -> None:
        layout = str(config.get("version") or config.get("format") or "gemm").lower()
        if layout != "gemm":
            raise UnknownSchemeError(f"AWQ in the layout {layout!r}")
        if (bits := config.get("bits", 4)) != 4:
            raise UnknownSchemeError(f"{bits}-bit AWQ")
        self.default, self.overrides = _Settings(4, _group_columns(config), is_awq=True), []
