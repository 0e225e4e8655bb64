"""Finds the routed experts among a checkpoint's tensors, and fills packed memory with them."""

import re
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from kt_kernel.base._blocks import Extent
from kt_kernel.checkpoint._quantised import Quantised, Scheme, Storer, companion_name
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.ops._formats import LayerFormat, WeightFormat, layer_format
from kt_kernel.ops._layout import Layout, rows_of
from kt_kernel.ops._packed import PackedExperts, Projection
from kt_kernel.weights._supply import Piece, Supply

# What families call one expert's matrices.
PER_EXPERT_NAMES: dict[str, Projection] = {
    "gate_proj": "gate", "up_proj": "up", "down_proj": "down",
    "w1": "gate", "w3": "up", "w2": "down",
    "fc1": "gate", "fc3": "up", "fc2": "down",
}  # fmt: skip
# What they call tensors that stack all of a layer's experts.
_STACKED_NAMES = {
    "experts.gate_up_proj": "gate_up", "experts.up_proj": "up", "experts.down_proj": "down",
    "input_linear.weight": "gate_up", "output_linear.weight": "down",
    "experts.fc1.weight": "gate_up", "experts.fc2.weight": "down",
    "experts.w13_weight": "gate_up", "experts.w2_weight": "down",
    "experts.gate_and_up_projs": "up", "experts.down_projs": "down",
    "moe.gate_proj.weight": "gate", "moe.up_proj.weight": "up", "moe.down_proj.weight": "down",
    "feed_forward.up_proj": "up", "feed_forward.down_proj": "down",
}  # fmt: skip
_ALWAYS_INTERLEAVED = "experts.w13_weight"

# A matrix is `<block>.<key>`. Its companions (bias, scales, packed codes) add a suffix that begins with "_".
_PER_EXPERT = re.compile(rf"(.*)\.(experts\.(\d+)\.({'|'.join(PER_EXPERT_NAMES)})\.weight)(_\w+)?")
_STACKED = re.compile(rf"(.*)\.({'|'.join(map(re.escape, _STACKED_NAMES))})(_\w+)?")


@contextmanager
def naming(source: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from None


@dataclass
class Stored:
    """One matrix or stack of matrices. `tensors` is keyed by suffix: "" for the weights, "_bias", "_scale_inv"..."""

    name: str
    tensors: dict[str, StoredTensor] = field(default_factory=dict)


@dataclass
class Block:
    """One MoE block's experts, keyed by (expert, or None if stacked; "gate", "up", "gate_up" or "down")."""

    origin: str
    name: str
    stored: dict[tuple[int | None, str], Stored] = field(default_factory=dict)

    @property
    def stacked(self) -> bool:
        return next(iter(self.stored))[0] is None

    @property
    def num_experts(self) -> int:
        if self.stacked:
            return next(iter(next(iter(self.stored.values())).tensors.values())).shape[0]
        return 1 + max(expert or 0 for expert, _ in self.stored)

    @property
    def tensor_names(self) -> list[str]:
        return [tensor.name for stored in self.stored.values() for tensor in stored.tensors.values()]

    def get(self, expert: int, projection: Projection) -> tuple[Stored, bool]:
        """Where that matrix is, and whether gate and up are fused there."""
        index = None if self.stacked else expert
        if projection != "down" and (index, "gate_up") in self.stored:
            return self.stored[index, "gate_up"], True
        if (index, projection) in self.stored:
            return self.stored[index, projection], False
        peer = next((stored.name for (_, role), stored in self.stored.items() if role == projection), None)
        name = re.sub(r"experts\.\d+\.", f"experts.{expert}.", peer or f"the {projection} projection of {self.name}")
        raise ValueError(f"{self.origin} lacks {name}")


@dataclass(frozen=True)
class Source:
    """Where one `[out, in]` matrix of a slot lies: `stored[index]`, transposed or not, then `rows`."""

    slot: int
    projection: Projection
    stored: Stored
    index: int | None
    transposed: bool
    rows: slice
    shape: tuple[int, ...]  # that the weights' tensor must have, if it is not quantised
    quantised: Quantised | None = None

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat() if self.quantised is None else self.quantised.format_of(self.rows)

    def check(self, has_bias: bool) -> None:
        tensors = self.stored.tensors
        shape = (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape
        expected = {} if self.quantised else {"": self.shape}
        if has_bias:
            expected["_bias"] = shape[:-1]
        for suffix in expected.keys() - tensors.keys():
            raise ValueError(f"{next(iter(tensors.values())).file.parent} lacks {self.stored.name}{suffix}")
        if self.quantised and self.quantised.shape != shape:
            raise ValueError(f"{self.quantised.codes} holds {list(self.quantised.shape)} weights, not {list(shape)}")
        for suffix, tensor in tensors.items():
            # AutoGPTQ gives every layer a bias, of zeros.
            if suffix == "_bias" and not has_bias and ("_qweight" not in tensors or tensor.read().any()):
                raise ValueError(f"{tensor} is a bias, and this layer has none")
            if suffix in expected and tensor.shape != expected[suffix]:
                raise ValueError(f"{tensor} has the shape {list(tensor.shape)}, not {list(expected[suffix])}")
            if suffix not in expected and not self.quantised:
                raise ValueError(f"{tensor} belongs to quantised weights, but {self.stored.name} is not quantised")

    def values(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """All the rows of the matrix that has `rows`, as `[out, in]`. Plain weights keep their dtype by default."""
        if self.quantised:
            return self.quantised.values(self.index, dtype or torch.bfloat16)
        weight = self.stored.tensors[""].read(self.index).to(dtype=dtype)
        return weight.T if self.transposed else weight

    def extents(self) -> list[Extent]:
        """What its piece reads. A stack's companion, such as one scale for all of it, need not be a stack itself."""
        tensors, count = self.stored.tensors.values(), self.shape[:1]
        return [one for tensor in tensors for one in tensor.extents(self.index if tensor.shape[:1] == count else None)]

    def piece(self, experts: PackedExperts) -> Piece:
        codes = self.quantised
        storer = codes.storer(self.index, self.rows, experts, self.slot, self.projection) if codes else None
        return Piece(self.slot, self.extents(), partial(self._store, experts, storer))

    def _store(self, experts: PackedExperts, store_codes: Storer) -> None:
        tensors, slot, projection = self.stored.tensors, self.slot, self.projection
        with naming(self.quantised or tensors[""]):
            if store_codes:
                store_codes()
            else:
                if self.quantised and (wanted := experts.weight_format.of(projection)).quantised:
                    origin = f" from {self.weight_format}" if self.weight_format.quantised else ""
                    warnings.warn(f"requantising experts{origin} to {wanted}; the errors of both add up", stacklevel=1)
                experts.store(slot, projection, self.values()[self.rows])
        if experts.has_bias:
            with naming(tensors["_bias"]):
                experts.store_bias(slot, projection, tensors["_bias"].read(self.index)[self.rows])


def _shared_format(matrices: Iterable[Source], must_agree: bool) -> WeightFormat:
    """If there is none, BF16 or an error."""
    sources = {source.weight_format: source for source in matrices}
    widened = sources[WeightFormat()].quantised if WeightFormat() in sources else None
    if must_agree and widened and widened.codes.dtype_code not in ("F32", "BF16", "F16"):
        cause = "no packed format has their reordered groups (act-order) or 8-bit zero points"
        warnings.warn(f"these quantised experts are held as BF16: {cause}. weights='int8' halves that", stacklevel=1)
    if len(sources) > 1:  # a fused matrix may be cut within a block, which then needs a scale for each row
        sources = {replace(weight_format, group_rows=1): source for weight_format, source in sources.items()}
    if len(sources) > 1 and must_agree:
        found = " and ".join(f"{source.stored.name} is {source.weight_format}" for source in sources.values())
        raise ValueError(f"the experts of a layer must share a format, but {found}; choose one with `weights`")
    return next(iter(sources)) if len(sources) == 1 else WeightFormat()


@dataclass(frozen=True)
class StoredExperts:
    """One layer's experts, as they lie in the checkpoint's files."""

    matrices: tuple[Source, ...]

    def pieces(self, experts: PackedExperts) -> list[Piece]:
        """They fill `experts`, which must be empty. A file that has changed since its header was read is an error."""
        return [matrix.piece(experts) for matrix in self.matrices]

    def fill(self, experts: PackedExperts) -> None:
        Supply(self.pieces(experts)).fill()

    def only(self, slots: Container[int]) -> "StoredExperts":
        return StoredExperts(tuple(matrix for matrix in self.matrices if matrix.slot in slots))

    @property
    def tensors(self) -> list[StoredTensor]:
        return [tensor for matrix in self.matrices for tensor in matrix.stored.tensors.values()]

    def weight_format(self, must_agree: bool) -> LayerFormat:
        """What holds all the matrices as published. Each projection may have a format of its own."""
        if len({replace(own, group_rows=1) for own in {matrix.weight_format for matrix in self.matrices}}) < 2:
            return _shared_format(self.matrices, must_agree)
        gate, up, down = ([one for one in self.matrices if one.projection == own] for own in ("gate", "up", "down"))
        return layer_format(*(_shared_format(own, must_agree) for own in (gate or up, up, down)))


def find_blocks(tensors: Mapping[str, StoredTensor], origin: str) -> list[Block]:
    blocks: dict[str, Block] = {}
    for name, tensor in tensors.items():
        key: tuple[int | None, str]
        # A bias per expert is filed with its matrix, so that it cannot be dropped unseen.
        if match := _PER_EXPERT.fullmatch(re.sub(r"\.bias$", ".weight_bias", companion_name(name))):
            block, matrix, expert, leaf, suffix = match.groups()
            key = int(expert), PER_EXPERT_NAMES[leaf]
        elif match := _STACKED.fullmatch(name):
            block, matrix, suffix = match.groups()
            key = None, _STACKED_NAMES[matrix]
        else:
            continue
        stored = blocks.setdefault(block, Block(origin, block)).stored
        stored.setdefault(key, Stored(f"{block}.{matrix}")).tensors[suffix or ""] = tensor
    return list(blocks.values())


def _is_transposed(block: Block, layout: Layout) -> bool:
    """Stacked tensors come both ways within one family. A square matrix tells nothing, so ask each in turn."""
    for role in ("down", "gate_up") if layout.activation.has_gate else ("down",):
        shape = layout.matrix_shape(f"{role}_proj")
        tensors = block.stored[None, role].tensors if (None, role) in block.stored else {}
        if "" in tensors and shape[0] != shape[1] and tensors[""].shape[1:] in (shape, shape[::-1]):
            return tensors[""].shape[1:] != shape
    return block.stacked and layout.transposed


def stored_experts(block: Block, layout: Layout, source_of_slot: Iterable[int], scheme: Scheme) -> StoredExperts:
    """What to read for each slot. Everything that the headers can show to be wrong is an error here."""
    transposed = _is_transposed(block, layout)
    count = block.num_experts
    stack = (count,) if block.stacked else ()
    matrices = []
    for slot, expert in enumerate(source_of_slot):
        for projections in layout.parameters.values():
            for projection in projections:
                stored, fused = block.get(expert, projection)
                if block.stacked and not 0 <= expert < count:
                    raise ValueError(f"{stored.name} in {block.origin} has {count} experts, and no expert {expert}")
                shape, rows = ((1 + fused) * layout.intermediate_size, layout.hidden_size), slice(None)
                if fused:
                    interleaved = layout.interleaved or stored.name.endswith(_ALWAYS_INTERLEAVED)
                    rows = rows_of(projection, layout.intermediate_size, interleaved)
                if transposed != (projection == "down"):
                    shape = shape[::-1]
                index = expert if block.stacked else None
                quantised = scheme.matrix(stored.name, stored.tensors, transposed)
                source = Source(slot, projection, stored, index, transposed, rows, (*stack, *shape), quantised)
                source.check(layout.has_bias)
                matrices.append(source)
    return StoredExperts(tuple(matrices))
