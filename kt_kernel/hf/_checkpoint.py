"""Finds the routed experts among a checkpoint's tensors and streams them into packed memory. Needs no transformers."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kt_kernel._packed import PackedExperts, Projection
from kt_kernel.hf._layout import Layout, rows_of
from kt_kernel.hf._shards import Shards, StoredTensor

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
    """Where one `[out, in]` matrix lies: `stored[index]`, transposed or not, then `rows` of that."""

    stored: Stored
    index: int | None
    transposed: bool
    rows: slice
    shape: tuple[int, ...]  # that the weights' tensor must have

    def check(self, has_bias: bool) -> None:
        tensors = self.stored.tensors
        expected = {"": self.shape}
        if has_bias:
            expected["_bias"] = (*self.shape[:-2], self.shape[-1 if self.transposed else -2])
        for suffix, tensor in tensors.items():
            if suffix == "_bias" and not has_bias:
                raise ValueError(f"{tensor} is a bias, and this layer has none")
            if suffix not in expected or not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
                raise ValueError(f"{tensor} belongs to quantised weights, which cannot be read yet")
            if tensor.shape != expected[suffix]:
                raise ValueError(f"{tensor} has the shape {list(tensor.shape)}, not {list(expected[suffix])}")
        for suffix in expected.keys() - tensors.keys():
            raise ValueError(f"{next(iter(tensors.values())).file.parent} lacks {self.stored.name}{suffix}")

    def store(self, experts: PackedExperts, slot: int, projection: Projection) -> None:
        weight = self.stored.tensors[""].read(self.index)
        experts.store(slot, projection, (weight.T if self.transposed else weight)[self.rows])
        if experts.has_bias:
            experts.store_bias(slot, projection, self.stored.tensors["_bias"].read(self.index)[self.rows])


Plan = list[tuple[int, Projection, Source]]


def find_blocks(shards: Shards) -> list[Block]:
    blocks: dict[str, Block] = {}
    for name, tensor in shards.tensors.items():
        key: tuple[int | None, str]
        # A bias per expert is filed with its matrix, so that it cannot be dropped unseen.
        if match := _PER_EXPERT.fullmatch(re.sub(r"\.bias$", ".weight_bias", name)):
            block, matrix, expert, leaf, suffix = match.groups()
            key = int(expert), PER_EXPERT_NAMES[leaf]
        elif match := _STACKED.fullmatch(name):
            block, matrix, suffix = match.groups()
            key = None, _STACKED_NAMES[matrix]
        else:
            continue
        stored = blocks.setdefault(block, Block(shards.origin, block)).stored
        stored.setdefault(key, Stored(f"{block}.{matrix}")).tensors[suffix or ""] = tensor
    return list(blocks.values())


def _is_transposed(block: Block, layout: Layout) -> bool:
    """Stacked tensors come both ways within one family. A square matrix tells nothing, so ask each in turn."""
    hidden, intermediate = layout.hidden_size, layout.intermediate_size
    outputs_and_inputs = {"down": (hidden, intermediate), "gate_up": (2 * intermediate, hidden)}
    for role, shape in outputs_and_inputs.items():
        tensors = block.stored[None, role].tensors if (None, role) in block.stored else {}
        if "" in tensors and shape[0] != shape[1] and tensors[""].shape[1:] in (shape, shape[::-1]):
            return tensors[""].shape[1:] != shape
    return block.stacked and layout.transposed


def plan(block: Block, layout: Layout, source_of_slot: Iterable[int]) -> Plan:
    """What to read for each slot. Everything that the headers can show to be wrong is an error here."""
    transposed = _is_transposed(block, layout)
    count = block.num_experts
    stack = (count,) if block.stacked else ()
    steps: Plan = []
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
                source = Source(stored, expert if block.stacked else None, transposed, rows, (*stack, *shape))
                source.check(layout.has_bias)
                steps.append((slot, projection, source))
    return steps


def stream(steps: Plan, experts: PackedExperts, advance: Callable[[int], object] = lambda _: None) -> None:
    """One matrix is in memory at a time."""
    for slot, projection, source in steps:
        source.store(experts, slot, projection)
        advance(1)


def _interleaves(path: Path) -> bool:
    config = (path if path.is_dir() else path.parent) / "config.json"
    return config.is_file() and json.loads(config.read_text(encoding="utf-8")).get("model_type") == "gpt_oss"


def load_layer(
    experts: PackedExperts, path: str | os.PathLike[str], layer_idx: int, source_of_slot: Sequence[int]
) -> None:
    """Fills slot `p` of `experts` with expert `source_of_slot[p]` of one layer of the checkpoint at `path`."""
    blocks = find_blocks(Shards.open_local(path))
    found = [block for block in blocks if re.search(rf"(^|\.)layers\.{layer_idx}(\.|$)", block.name)]
    # Beside the decoder there may be a vision tower or a multi-token predictor, with layers of its own.
    found = [block for block in found if not re.search("mtp|vis(ion|ual)|talker", block.name)] or found
    if not found:
        raise ValueError(f"{path} has no routed experts in layer {layer_idx}")
    if len(found) > 1:
        raise ValueError(f"{path} has several layers {layer_idx}: {', '.join(block.name for block in found)}")
    layout = Layout(
        experts.num_experts,
        experts.hidden_size,
        experts.intermediate_size,
        experts.epilogue,
        experts.has_bias,
        interleaved=_interleaves(Path(path)),
    )
    stream(plan(found[0], layout, source_of_slot), experts)
