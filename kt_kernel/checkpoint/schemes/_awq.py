"""`awq`, in AutoAWQ's GEMM layout.

`qweight` is `[in, out / 8]` words, `qzeros` `[groups, out / 8]` and `scales` `[groups, out]`. A word holds eight
outputs: from its lowest nibble up, the four even ones and then the four odd ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kt_kernel.checkpoint._codes import FLOAT_SCALES, Codes, Grouped, nibbles
from kt_kernel.checkpoint._quantised import Parts, Quantised, Scheme, UnknownSchemeError, refuse_others, require
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.checkpoint.schemes._gptq import group_columns, required_parts
from kt_kernel.ops._formats import WeightFormat


@dataclass(frozen=True)
class _Matrix(Grouped):
    zero_points: StoredTensor

    def read(self, index: int | None) -> Codes:
        outputs, inputs = self.shape
        nibble_of_output = torch.arange(outputs).view(-1, 2, 4).mT.flatten()
        codes, zero_points = (nibbles(part.read().view(torch.uint8)) for part in (self.codes, self.zero_points))
        codes = (codes[0::2] | codes[1::2] << 4).T.contiguous()[nibble_of_output]
        return Codes(self.weight_format, inputs, codes, self.scales.read().T, zero_points.T[nibble_of_output])


class Awq(Scheme):
    def __init__(self, config: Mapping[str, Any]) -> None:
        layout = str(config.get("version") or config.get("format") or "gemm").lower()
        if layout != "gemm":
            raise UnknownSchemeError(f"AWQ in the layout {layout!r}")
        if (bits := config.get("bits", 4)) != 4:
            raise UnknownSchemeError(f"{bits}-bit AWQ")
        self.columns = group_columns(config)

    def read(self, name: str, parts: Parts, suffix: str, transposed: bool) -> Quantised:
        codes, scales, zero_points = required_parts(name, parts, suffix)
        refuse_others(parts, {"_qweight", "_scales", "_qzeros"})
        inputs, words = codes.shape
        groups = -(-inputs // (self.columns or inputs))
        require(codes, ("I32",), (inputs + inputs % 2, words))
        require(scales, (*FLOAT_SCALES,), (groups, 8 * words))
        require(zero_points, ("I32",), (groups, words))
        weight_format = WeightFormat("int4", FLOAT_SCALES[scales.dtype_code], 1, self.columns, zero_points=True)
        return _Matrix(weight_format, (8 * words, inputs), codes, scales, zero_points)
