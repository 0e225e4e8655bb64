"""What every scheme's reader provides, and the names by which a matrix's tensors belong together."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kt_kernel.base._blocks import Extent
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.ops._formats import WeightFormat
from kt_kernel.ops._store import PackedWeights

# The tensors of one matrix, or of a stack of matrices, by the suffix that each adds to its name.
Parts = Mapping[str, StoredTensor]
Storer = Callable[[], None] | None

CODE_SUFFIXES = ("_qweight", "_packed", "_blocks", "")
_COMPANION = re.compile(
    r"(.*?)(_qweight|_packed|_blocks|_scale_inv|_scale_2|_scales?|_global_scale|_zero_point|_qzeros|_shape|_g_idx)"
)
# Activations are never quantised, so their scales have no use.
OF_ACTIVATIONS = re.compile(r".*(input_(global_)?scale(_ub)?|input_zero_point|activation_scale|\.[kv]_scale)")


class Quantised(ABC):
    """A checked matrix or stack. `shape` ends in (out, in), however its tensors lie; `index` picks from a stack."""

    shape: tuple[int, ...]
    codes: StoredTensor

    def __str__(self) -> str:
        return str(self.codes)

    def extents(self) -> list[Extent]:
        """Of all the tensors that it is read from."""
        return [one for part in vars(self).values() if isinstance(part, StoredTensor) for one in part.extents()]

    @abstractmethod
    def format_of(self, rows: slice) -> WeightFormat:
        """The packed format that holds these rows unchanged: BF16, if no other does."""

    @abstractmethod
    def values(self, index: int | None, dtype: torch.dtype) -> Tensor:
        """One `[out, in]` matrix."""

    @abstractmethod
    def storer(self, index: int | None, rows: slice, experts: PackedWeights, slot: int, projection: str) -> Storer:
        """What stores the codes as they are, or None if the format of `experts` cannot take them.

        A streamed matrix is stored twice in each step, so all that needs none of its bytes is decided here, once.
        """


class Scheme:
    """How a checkpoint declares that it stores its matrices. This base class is that of one that declares nothing."""

    def matrix(self, name: str, parts: Parts, transposed: bool = False) -> Quantised | None:
        """None for plain floats. `transposed` says how codes of a whole byte lie; smaller ones have only one way."""
        weights = parts.get("")
        if weights is not None and weights.dtype.is_floating_point and weights.dtype.itemsize >= 2:
            return None
        suffix = next((suffix for suffix in CODE_SUFFIXES if suffix in parts), None)
        return None if suffix is None else self.read(name, parts, suffix, transposed)

    def read(self, name: str, parts: Parts, suffix: str, transposed: bool) -> Quantised:
        """`parts[suffix]` holds codes."""
        raise ValueError(f"{parts[suffix]} is quantised, but config.json has no quantization_config that says how")


class UnknownSchemeError(Exception):
    """Its message completes "the checkpoint is quantised with"."""


def companion_name(name: str) -> str:
    """As a suffix on its weight's name. GPTQ and AWQ have no `weight`, and DeepSeek-V4 calls its scales `.scale`."""
    return re.sub(r"\.(qweight|qzeros|scales|g_idx)$", r".weight_\1", re.sub(r"\.scale$", ".weight_scale_inv", name))


def refuse_others(parts: Parts, known: set[str]) -> None:
    for other in sorted(parts.keys() - known - {"_bias"}):
        if not OF_ACTIVATIONS.fullmatch(other):
            raise ValueError(f"{parts[other]} belongs to a quantisation scheme that cannot be read")


def require(tensor: StoredTensor, dtype_codes: tuple[str, ...], shape: tuple[int, ...]) -> StoredTensor:
    if tensor.dtype_code not in dtype_codes or tensor.shape != shape:
        raise ValueError(
            f"{tensor} is {tensor.dtype_code} {list(tensor.shape)}, where the quantization_config calls for "
            f"{' or '.join(dtype_codes)} {list(shape)}"
        )
    return tensor


@dataclass(frozen=True)
class Decoded(StoredTensor):
    """Reads as the values of `source`."""

    source: Quantised

    def extents(self, index: int | None = None) -> list[Extent]:
        return self.source.extents()

    def read(self, index: int | None = None) -> Tensor:
        if index is None and len(self.shape) == 3:
            return torch.stack([self.read(index) for index in range(self.shape[0])])
        values = self.source.values(index, self.dtype)
        if not all(extreme.isfinite() for extreme in values.aminmax()):
            raise ValueError(f"{self} has a value or a scale that is not finite in {self.dtype}")
        return values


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
        if is_weight and not is_used(name) and not any(is_used(part.name) for part in parts.values()):
            if len(parts) == 1 and "" in parts:
                result[name] = parts[""]
            continue
        if is_weight and (found := scheme.matrix(name, parts)):
            nbytes = math.prod(found.shape) * max(dtype.itemsize, 2)
            result[name] = Decoded(found.codes.file, name, code, found.shape, 0, nbytes, found)
            continue
        for suffix, tensor in parts.items():
            if is_weight and suffix and "" in parts and not is_used(tensor.name) and is_used(name):
                raise ValueError(f"{tensor} belongs to quantised weights, but {name} is {parts[''].dtype_code}")
            if is_used(tensor.name) or not _is_idle(tensor, matrices):
                result[tensor.name] = tensor
    return result


def _is_idle(tensor: StoredTensor, matrices: Mapping[str, Parts]) -> bool:
    """A scale for activations, or the bias of zeros that AutoGPTQ gives to every layer."""
    if tensor.name.endswith(".bias") and "_qweight" in matrices.get(f"{tensor.name.removesuffix('bias')}weight", ()):
        return not tensor.read().any()
    return bool(OF_ACTIVATIONS.fullmatch(tensor.name))
