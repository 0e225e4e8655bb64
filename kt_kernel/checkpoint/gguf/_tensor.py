"""One tensor of a GGUF file."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.checkpoint.gguf._types import FLOAT_TYPES, QUANTISED_TYPES, decode_rows


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """`dtype_code` is the GGUF type, and `shape` is in PyTorch's order. All dimensions but the last count as rows."""

    factors: "GgufTensor | None" = None  # NVFP4's second scale, for each matrix

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    def require_readable(self) -> None:
        if self.dtype_code not in (types := (*FLOAT_TYPES, *QUANTISED_TYPES)):
            raise ValueError(f"{self} has the type {self.dtype_code}, and only these can be read: {', '.join(types)}")

    def row_bytes(self, rows: range) -> Tensor:
        size = self.nbytes // self.num_rows
        place = (len(rows), size), self.offset + rows.start * size, len(rows) * size
        return StoredTensor(self.file, self.name, "U8", *place, stamp=self.stamp).read()

    def factor(self, row: int) -> float:
        """Of the matrix that has this row."""
        if self.factors is None:
            return 1
        factors = self.factors.values(range(1), torch.float32)[0]
        return float(factors[row * len(factors) // self.num_rows])

    def values(self, rows: range, dtype: torch.dtype) -> Tensor:
        """Goes a few rows at a time, so that little but the result is in memory. They must share their `factor`."""
        result = torch.empty(len(rows), self.shape[-1], dtype=dtype, device="cpu")
        step, factor = 1 + (1 << 20) // self.shape[-1], self.factor(rows.start)
        for first in range(0, len(rows), step):
            data, part = self.row_bytes(rows[first : first + step]), result[first : first + step]
            is_float = self.dtype_code in FLOAT_TYPES
            part.copy_(data.view(self.dtype) if is_float else decode_rows(self.dtype_code, data, factor))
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
