"""Views of a GGUF file's tensors, which read as those of the checkpoint that it was converted from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from kt_kernel.base._blocks import Extent
from kt_kernel.checkpoint._quantised import Parts, Quantised, Scheme, Storer
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._names import PER_LAYER_EMBEDDING, experts_name, usual_name
from kt_kernel.checkpoint.gguf._pieces import Piece, pieces_of
from kt_kernel.checkpoint.gguf._types import FLOAT_TYPES, GgufTensor, packed_format, store_rows
from kt_kernel.ops._formats import WeightFormat
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import Projection
from kt_kernel.ops._store import PackedWeights

_MAX_ROWS = 1 << 22
# The published name of each, and llama.cpp's.
_PREDICTION_NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
# The constants with which Qwen4 hashes its n-grams are among the file's settings.
_HASH_CONSTANTS = {
    "layer_multipliers": "layer_multipliers", "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}  # fmt: skip


@dataclass(frozen=True)
class _View(StoredTensor):
    """Has the checkpoint's name and shape. Messages give the names of the file's own tensors."""

    sources: tuple[GgufTensor, ...]

    @classmethod
    def of(cls, name: str, shape: Sequence[int], sources: Sequence[GgufTensor], **fields: Any) -> "_View":
        first, nbytes = sources[0], sum(source.nbytes for source in sources)
        is_mixed = any(source.dtype_code != first.dtype_code for source in sources)
        code = "F32" if is_mixed else first.dtype_code  # FP32 holds the values of any type.
        return cls(first.file, name, code, (*shape,), first.offset, nbytes, (*sources,), stamp=first.stamp, **fields)

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(map(str, self.sources)))

    def values(self, index: int | None, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def extents(self, index: int | None = None) -> list[Extent]:
        return [extent for source in self.sources for extent in source.row_extents(range(source.num_rows))]

    def read(self, index: int | None = None) -> Tensor:
        return self.values(index, self.dtype)


@dataclass(frozen=True)
class _Dense(_View):
    pieces: tuple[Piece, ...]

    def _piece_values(self, piece: Piece, source: GgufTensor, dtype: torch.dtype) -> Tensor:
        shape = piece.shape(self.shape)
        dtype = torch.float32 if piece.plus_one or piece.negated_exponential else dtype
        values = source.values(range(source.num_rows), dtype)
        if piece.negated_exponential and (values >= 0).any():
            raise ValueError(f"{source} has a value that is not negative")
        return values.view(shape)

    def values(self, index: int | None, dtype: torch.dtype) -> Tensor:
        if self.pieces[0].is_plain:
            whole = self._piece_values(self.pieces[0], self.sources[0], dtype)
        else:
            whole = torch.empty(self.shape, dtype=dtype, device="cpu")
            for piece, source in zip(self.pieces, self.sources, strict=True):
                piece.restore(self._piece_values(piece, source, dtype), whole)
        return whole if index is None else whole[index]

    @property
    def keeps_blocks(self) -> bool:
        """Whether the model's matrix consists of the file's own blocks, all of one type and with one factor."""
        first = self.sources[0]
        if self.dtype_code in FLOAT_TYPES or len({source.factor(0) for source in self.sources}) > 1:
            return False
        return all(
            not (piece.transposed or piece.plus_one or piece.negated_exponential)
            and source.shape[-1] == self.shape[-1]
            and (piece.columns is None or piece.block_order(first.block_weights) is not None)
            for piece, source in zip(self.pieces, self.sources, strict=True)
        )

    def _piece_bytes(self, piece: Piece, source: GgufTensor) -> Tensor:
        data = source.row_bytes(range(source.num_rows))
        if piece.columns is not None and (order := piece.block_order(source.block_weights)) is not None:
            data = data.view(len(data), len(order), -1)[:, order].flatten(1)
        return data

    def row_bytes(self) -> Tensor:
        """The blocks of each of the model's rows, if it `keeps_blocks`."""
        data = [self._piece_bytes(piece, source) for piece, source in zip(self.pieces, self.sources, strict=True)]
        places = [piece.rows for piece in self.pieces if piece.rows is not None]
        return torch.cat(data)[torch.cat(places).argsort()] if places else data[0]


@dataclass(frozen=True)
class _Experts(_View):
    """One projection, or gate and up fused; of one `expert`, or of all. A stack of biases has a row for each."""

    projections: tuple[Projection, ...]
    layout: Layout
    expert: int | None

    def rows_of(self, part: int, index: int | None) -> range:
        """Of `sources[part]`, which may join gate and up."""
        expert, source = self.expert if index is None else index, self.sources[part]
        assert expert is not None
        if len(source.shape) == 2:
            return range(expert, expert + 1)
        rows = range(expert * source.shape[1], (expert + 1) * source.shape[1])
        if self.projections[part] == "down" or len(rows) == self.layout.intermediate_size:
            return rows
        return rows[: len(rows) // 2] if self.projections[part] == "gate" else rows[len(rows) // 2 :]

    def extents(self, index: int | None = None) -> list[Extent]:
        return [
            one for part, source in enumerate(self.sources) for one in source.row_extents(self.rows_of(part, index))
        ]

    def values(self, index: int | None, dtype: torch.dtype) -> Tensor:
        """`[out, in]`, or `[out]`."""
        parts = [source.values(self.rows_of(part, index), dtype) for part, source in enumerate(self.sources)]
        parts = parts if len(self.sources[0].shape) == 3 else [part[0] for part in parts]
        return torch.stack(parts, int(self.layout.interleaved)).flatten(0, 1)


@dataclass(frozen=True)
class _Routes(_View):
    """DeepSeek-V4's table of the experts that each token goes to."""

    num_experts: int

    def values(self, index: int | None, dtype: torch.dtype) -> Tensor:
        (source,) = self.sources
        table = source.row_bytes(range(source.num_rows)).view(torch.int32).view(self.shape)
        if table.min() < 0 or table.max() >= self.num_experts:
            raise ValueError(f"{source} names an expert that is not among the model's {self.num_experts}")
        return (table if index is None else table[index]).to(dtype)


@dataclass(frozen=True)
class _Constants(_View):
    """A vector that is no tensor of the file."""

    numbers: tuple[float, ...]

    @classmethod
    def holding(cls, file: GgufFile, name: str, code: str, numbers: Sequence[float]) -> _View:
        nbytes = len(numbers) * {"I64": 8, "F32": 4}[code]
        return cls(file.path, name, code, (len(numbers),), 0, nbytes, (), (*numbers,))

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    def values(self, index: int | None, dtype: torch.dtype) -> Tensor:
        return torch.tensor(self.numbers if index is None else self.numbers[index], dtype=dtype, device="cpu")


class _QuantisedView(Quantised):
    codes: _View

    def __init__(self, view: _View, transposed: bool) -> None:
        self.codes = view
        self.shape = (*view.shape[:-2], *view.shape[:-3:-1]) if transposed else view.shape

    def _part(self, rows: slice) -> int:
        """Of a fused matrix, the gate has the first row."""
        return 1 if rows.start else 0

    def format_of(self, rows: slice) -> WeightFormat:
        if isinstance(self.codes, _Dense) and not self.codes.keeps_blocks:
            return WeightFormat()
        return packed_format(self.codes.sources[self._part(rows)].dtype_code)

    def values(self, index: int | None, dtype: torch.dtype) -> Tensor:
        return self.codes.values(index, dtype)

    def storer(self, index: int | None, rows: slice, experts: PackedWeights, slot: int, projection: str) -> Storer:
        if isinstance(view := self.codes, _Dense):
            first = view.sources[0]
            return lambda: store_rows(experts, slot, projection, view.dtype_code, view.row_bytes(), first.factor(0))
        assert isinstance(view, _Experts)
        source, own = view.sources[self._part(rows)], view.rows_of(self._part(rows), index)
        if source.dtype_code in FLOAT_TYPES:
            return lambda: experts.store(slot, projection, source.values(own, source.dtype))
        if experts.weight_format.of(projection) != self.format_of(rows):
            return None
        return partial(source.store, own, experts, slot, projection)


class GgufScheme(Scheme):
    def matrix(self, name: str, parts: Parts, transposed: bool = False) -> Quantised | None:
        if (view := parts.get("")) is None:  # Gemma's `router.scale` only has the name of a quantised weight's scale.
            return None
        assert isinstance(view, _View)
        is_plain = isinstance(view, _Dense) and view.dtype_code in FLOAT_TYPES
        return None if is_plain else _QuantisedView(view, transposed)


def unchanged_source(view: StoredTensor) -> GgufTensor | None:
    """The file's tensor, if `view` shows all of it just as it lies."""
    if isinstance(view, _Dense) and view.pieces[0].is_plain and view.sources[0].shape == view.shape:
        return view.sources[0]
    return None


def _fitting(tensor: GgufTensor, shape: Sequence[int]) -> GgufTensor:
    if [*filter((1).__ne__, tensor.shape)] != [*filter((1).__ne__, shape)]:
        found = f"{tensor} has the shape {list(tensor.shape)}"
        raise ValueError(f"{found}, where the settings of the file call for {list(shape)}")
    return tensor


def _cut(tensor: GgufTensor, first: int, count: int, whole: int) -> GgufTensor:
    """Some of the `whole` rows of a matrix, or elements of a vector."""
    if tensor.shape[0] != whole or (len(tensor.shape) == 1 and tensor.block_weights > 1):
        raise ValueError(f"{tensor} is {tensor.dtype_code} {list(tensor.shape)}, which is not {whole:,} whole rows")
    size = tensor.nbytes // whole
    return replace(tensor, shape=(count, *tensor.shape[1:]), offset=tensor.offset + first * size, nbytes=count * size)


def _view_of_pieces(file: GgufFile, name: str, shape: Sequence[int], pieces: Sequence[Piece]) -> _View:
    sources = []
    for piece in pieces:
        source, wanted = file.tensor(piece.name), piece.shape(shape)
        source.require_readable()
        _fitting(source, (piece.joined_rows or wanted[0], *wanted[1:]))
        sources.append(
            source if piece.first_row is None else _cut(source, piece.first_row, wanted[0], piece.joined_rows)
        )
    view = _Dense.of(name, shape, sources, pieces=(*pieces,))
    # Only a module's weight can stay quantised, but llama.cpp quantises other matrices too.
    return view if name.endswith(".weight") or view.dtype_code in FLOAT_TYPES else replace(view, dtype_code="F32")


def _ngram_view(file: GgufFile, config: Any, name: str, shape: Sequence[int]) -> _View:
    """Qwen4's checkpoints have its table of n-grams in parts of one size, and the constants of its hash as tensors."""
    if part := re.search(r"\.shard_(\d+)\.weight$", name):
        first, rows = int(part[1]) * shape[0], config.split_ngram_parts * shape[0]
        return _view_of_pieces(file, name, shape, [Piece(PER_LAYER_EMBEDDING, first_row=first, joined_rows=rows)])
    key = f"qwen4exp.ple.{_HASH_CONSTANTS[name.rpartition('.')[2]]}"
    numbers = file.get(key, list, of=int)[: shape[0]]
    if len(numbers) < shape[0] or max(numbers) >= 1 << 63:
        raise ValueError(f"the setting {key} in {file} is not {shape[0]} signed integers of 64 bits")
    return _Constants.holding(file, name, "I64", numbers)


def dense_view(file: GgufFile, config: Any, own_name: str, name: str, shape: Sequence[int]) -> _View | None:
    """The model's tensor `own_name`, or the part of it that checkpoints call `name`. None if llama.cpp has no such."""
    if ".ple_embedding." in name:
        return _ngram_view(file, config, name, shape)
    own_name = own_name if usual_name(config, own_name) else name
    if shape and shape[0] > _MAX_ROWS:
        raise ValueError(f"the settings of {file} give {usual_name(config, own_name)} {shape[0]:,} rows")
    if not (pieces := pieces_of(config, own_name, shape, file.tensors)):
        return None
    if own_name.endswith(".tid2eid"):
        if (table := _fitting(file.tensor(pieces[0].name), shape)).dtype_code != "I32":
            raise ValueError(f"{table} has the type {table.dtype_code}, not I32")
        return _Routes.of(name, shape, [table], num_experts=config.n_routed_experts)
    if own_name.endswith(".per_expert_scale") and file.tensor(pieces[0].name.replace(".scale", ".weight")).factors:
        return _Constants.holding(file, name, "F32", shape[0] * [1.0])  # NVFP4's second scales include Gemma's.
    return _view_of_pieces(file, name, shape, pieces)


def expert_tensor(file: GgufFile, layer: int, layout: Layout, projection: Projection, is_bias: bool) -> GgufTensor:
    ending = "bias" if is_bias else "weight"
    name, (outputs, inputs) = f"{experts_name(layer, projection)}.{ending}", layout.projection_shape(projection)
    if projection != "down" and not is_bias and (joined := f"{experts_name(layer, 'gate_up')}.weight") in file.tensors:
        name, outputs = joined, 2 * outputs
    shape = (layout.num_experts, outputs) if is_bias else (layout.num_experts, outputs, inputs)
    file.tensor(name).require_readable()
    return replace(_fitting(file.tensor(name), shape), shape=shape)


def experts_view(
    file: GgufFile, layer: int, layout: Layout, name: str, shape: Sequence[int], expert: int | None, role: str
) -> _View:
    """For a tensor that `find_blocks` has filed under (`expert`, `role`)."""
    projections = layout.parameters["gate_up_proj"] if role == "gate_up" else (cast(Projection, role),)
    sources = [expert_tensor(file, layer, layout, part, name.endswith("_bias")) for part in projections]
    return _Experts.of(name, shape, sources, projections=projections, layout=layout, expert=expert)


def prediction_views(
    file: GgufFile, config: Any, shapes: Mapping[str, Sequence[int]], layouts: Mapping[int, Layout]
) -> dict[str, StoredTensor]:
    """Of the layer with which Qwen3-Next and Qwen3.5 predict further tokens, if the file has it.

    transformers leaves it out, but a merged checkpoint keeps it: llama.cpp's converter demands it of these models.
    `shapes` are those of the model's tensors, and `layouts` those of each layer's experts.
    """
    layer, hidden = config.num_hidden_layers, config.hidden_size
    own = f"blk.{layer}.nextn"
    if config.model_type not in ("qwen3_next", "qwen3_5_moe_text") or f"{own}.eh_proj.weight" not in file.tensors:
        return {}
    views = [_view_of_pieces(file, "mtp.fc.weight", (hidden, 2 * hidden), [Piece(f"{own}.eh_proj.weight")])]
    for name, usual in _PREDICTION_NORMS.items():
        piece = Piece(f"{own}.{usual}.weight", plus_one=True)
        views.append(_view_of_pieces(file, f"mtp.{name}.weight", (hidden,), [piece]))

    # The rest is like the model's layers with full attention.
    like = config.layer_types.index("full_attention")
    for name, shape in shapes.items():
        inner = name.partition(f".layers.{like}.")[2]
        if inner and ".experts." not in inner:
            view = dense_view(file, config, f"layers.{layer}.{inner}", f"mtp.layers.0.{inner}", shape)
            views += [view] if view else []
    layout = layouts[like]
    for expert in range(layout.num_experts):
        for role in ("gate", "up", "down"):
            name = f"mtp.layers.0.mlp.experts.{expert}.{role}_proj.weight"
            views.append(experts_view(file, layer, layout, name, layout.projection_shape(role), expert, role))
    return {view.name: view for view in views}
