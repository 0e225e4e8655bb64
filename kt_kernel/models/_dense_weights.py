"""Chooses the dense weights that keep the checkpoint's format, and hands them to transformers without reading them."""

import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kt_kernel import _core
from kt_kernel.checkpoint._checkpoint import Checkpoint
from kt_kernel.checkpoint._linear import code_pieces, codes_of, value_pieces
from kt_kernel.checkpoint._quantised import Decoded, decoded
from kt_kernel.checkpoint._rows import StoredRows, joined, tensor_of_rows
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.config import LoadOptions
from kt_kernel.models._names import ModelNames
from kt_kernel.models._recognition import offloadable
from kt_kernel.models.dense._quantising import linear_layers, quantisable, takes_codes
from kt_kernel.ops._formats import FORMATS, WeightFormat
from kt_kernel.ops._plain import PlainLinear
from kt_kernel.ops._store import PackedLinear, Placement
from kt_kernel.ops.dense._threads import runtime_of
from kt_kernel.weights._cache import Shelf
from kt_kernel.weights._dense import DenseSource, DenseWeight
from kt_kernel.weights._residence import SLOTS
from kt_kernel.weights._supply import Supply

_LEAST_BYTES_IN_FILE = 64 << 20  # An embedding of floats that is smaller is not worth a read for each token.
_LAYER_NUMBER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class _Unread(StoredTensor):
    """transformers gets this in place of the `stored` tensor, and makes a parameter of what it gives."""

    stored: StoredTensor
    source: DenseSource

    def __str__(self) -> str:
        return str(self.stored)

    def __getitem__(self, key: object) -> Tensor:
        return DenseWeight(self.source)


@dataclass(frozen=True)
class _Use:
    """How the model uses a stored matrix. A linear layer holds it in `weight_format`, and an embedding reads `rows`."""

    stored: StoredTensor
    weight_format: WeightFormat | None
    rows: StoredTensor | None

    @property
    def nbytes(self) -> int:
        return self.weight_format.for_core().unpadded_bytes(*self.stored.shape) if self.weight_format else 0


class CachedBytes(NamedTuple):
    """Of the linear weights that join the cache: all of them, and the slots that they need if none stays in memory."""

    total: int = 0
    slots: int = 0

    @staticmethod
    def of(sizes: Mapping[str, int]) -> "CachedBytes":
        kinds: dict[str, list[int]] = {}
        for name, nbytes in sizes.items():
            kinds.setdefault(_LAYER_NUMBER.sub(".", name), []).append(nbytes)
        return CachedBytes(sum(sizes.values()), sum(sum(sorted(kind)[-SLOTS:]) for kind in kinds.values()))


def is_all_on_cpu(device_map: object) -> bool:
    places = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
    return device_map != 0 and all(str(place).startswith("cpu") for place in places)


def _runs_on_kernels(options: LoadOptions, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and options.dense_kernels


def cacheable(skeleton: PreTrainedModel, options: LoadOptions, dtype: torch.dtype) -> list[str]:
    """The dense weights that can be read again from the checkpoint: those of the linear layers in numbered layers."""
    if not _runs_on_kernels(options, dtype) or options.dense_weights != "auto":
        return []
    tied = {*skeleton.all_tied_weights_keys, *skeleton.all_tied_weights_keys.values()}
    weights = (f"{layer}.weight" for layer in quantisable(skeleton, linear_layers(skeleton)))
    return [name for name in weights if _LAYER_NUMBER.search(name) and name not in tied]


def _use_of(tensor: StoredTensor, owners: Mapping[str, nn.Module]) -> _Use | None:
    """`owners` are the modules that have this tensor as their weight, by name. None if one needs an ordinary tensor."""
    use = _Use(tensor, None, None)
    for name, module in owners.items():
        if getattr(getattr(module, "weight", None), "shape", None) != tensor.shape:
            return None
        is_large = isinstance(tensor, Decoded) or 2 * math.prod(tensor.shape) >= _LEAST_BYTES_IN_FILE
        if isinstance(module, nn.Embedding) and is_large and (rows := tensor_of_rows(tensor)):
            use = replace(use, rows=rows)
        elif takes_codes(name, module):
            codes = codes_of(tensor)
            use = replace(use, weight_format=codes.format_of(slice(None)) if codes else WeightFormat())
        else:
            return None
    return use


class DenseWeights:
    """The dense tensors of a model on the CPU, as `decoded` gives them. Only `attach` reads more than their headers."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        skeleton: Any,
        names: ModelNames,
        options: LoadOptions,
        dtype: torch.dtype,
    ) -> None:
        self._skeleton, self._options, self._dtype = skeleton, options, dtype
        self._uses: dict[str, tuple[str, _Use]] = {}  # by the model's name, with the checkpoint's
        tied = skeleton.all_tied_weights_keys
        for name, tensor in tensors.items() if _runs_on_kernels(options, dtype) else ():
            if len(homes := names(name)) == 1 and homes[0].endswith(".weight"):
                first = tied.get(homes[0], homes[0])
                modules = [one.removesuffix(".weight") for one in (first, *(one for one in tied if tied[one] == first))]
                if use := _use_of(tensor, {module: skeleton.get_submodule(module) for module in modules}):
                    self._uses[homes[0]] = name, use
        self._cacheable = [name for name in cacheable(skeleton, options, dtype) if name in self._uses]

    def sizes(self, experts: Container[str]) -> dict[str, int]:
        """The memory of each parameter outside the modules `experts`, without padding."""
        skeleton, tied, asked = self._skeleton, self._skeleton.all_tied_weights_keys, self._options.dense_weights
        sizes = {
            name: parameter.numel() * self._dtype.itemsize
            for name, parameter in skeleton.named_parameters()
            if name.rpartition(".")[0] not in experts and name not in tied
        }
        sizes |= {tied.get(name, name): use.nbytes for name, (_, use) in self._uses.items()}
        for layer in quantisable(skeleton, linear_layers(skeleton)) if asked != "auto" else ():
            shape = skeleton.get_submodule(layer).weight.shape
            sizes[f"{layer}.weight"] = FORMATS[asked].for_core().unpadded_bytes(*shape)
        return sizes

    @property
    def in_cache(self) -> CachedBytes:
        return CachedBytes.of({name: self._uses[name][1].nbytes for name in self._cacheable})

    def attach(self, shelf: Shelf, model_fits: bool) -> dict[str, StoredTensor]:
        """The tensors that replace some of the given ones. BF16 layers join the cache unless the model fits."""
        tensors: dict[str, StoredTensor] = {}
        cached = set(self._cacheable)
        for own_name in (*self._cacheable, *(name for name in self._uses if name not in cached)):
            name, use = self._uses[own_name]
            kind = _LAYER_NUMBER.sub(".", own_name) if own_name in cached else None
            if use.weight_format is None or use.weight_format.quantised or (kind and not model_fits):
                stored, rows = use.stored, StoredRows(use.rows) if use.rows else None
                source = DenseSource(stored.shape, self._linear(use, shelf, kind), rows, own_name in cached)
                tensors[name] = _Unread(stored.file, name, "BF16", stored.shape, 0, 0, stored, source)
        _core.release_recycled_memory()  # Reading the head took buffers that are larger than any that a step needs.
        return tensors

    def _linear(self, use: _Use, shelf: Shelf, kind: str | None) -> PackedLinear | PlainLinear | None:
        """Weights of a `kind` share the cache's slots. Any other is read at once, and stays."""
        if use.weight_format is None:
            return None
        outputs, inputs = use.stored.shape
        placement = Placement(self._options.threads or 0, self._options.pools or 0)
        if (codes := codes_of(use.stored)) is None:
            matrix = (plain := PlainLinear(outputs, inputs, runtime_of((placement.threads, placement.pools)))).matrix
            plain.set_residence(
                shelf.add((kind, "plain"), matrix, [matrix.nbytes], 1, Supply(value_pieces(use.stored, matrix)))
            )
            return plain
        packed = PackedLinear(outputs, inputs, weight_format=use.weight_format, placement=placement)
        if kind is None:
            Supply(code_pieces(codes, packed)).fill()
        else:
            shelf.add_packed(kind, packed, partial(code_pieces, codes))
        return packed


def dense_bytes(
    checkpoint: Checkpoint, skeleton: PreTrainedModel, options: LoadOptions, dtype: torch.dtype
) -> dict[str, int]:
    """`DenseWeights.sizes` of a model that is not loaded. `skeleton` is the stock model on `meta`."""
    names, layouts = ModelNames(skeleton), {finding.name: layout for finding, layout in offloadable(skeleton)}
    stored = checkpoint.stored(names, layouts)
    dense = {name: one for name, one in stored.tensors.items() if ".experts." not in name}
    dense = joined(decoded(dense, stored.scheme, dtype, names), names)
    return DenseWeights(dense, skeleton, names, options, dtype).sizes(layouts)
