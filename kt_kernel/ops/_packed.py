"""One layer's frozen experts, packed once for forward and backward."""

import itertools
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kt_kernel import _core
from kt_kernel.ops._formats import SCALE_DTYPES, LayerFormat, WeightFormat, checked_products
from kt_kernel.ops._tensors import as_core_float, share

Projection = Literal["gate", "up", "down"]

SEGMENT_ALIGNMENT = 2 << 20  # in a file that a layer maps: a huge page
LAYOUT_WITHOUT_GAPS = 2  # the next one differs only by the gaps between rows of BF16 blocks

_layers: weakref.WeakValueDictionary[int, _core.Layer] = weakref.WeakValueDictionary()
_layer_ids = itertools.count()


@dataclass(frozen=True)
class Activation:
    """What turns the gate `g` and the up projection `u` into the down projection's input.

    silu           silu(g) * u
    gelu_tanh      gelu_tanh(g) * u
    clamped_silu   silu(g) * u, after g = min(g, limit) and u = clamp(u, -up_limit, up_limit)
    clamped_swish  (u + 1) * g * sigmoid(alpha * g), after the same clamps
    relu2          relu(u) ** 2; such experts have no gate
    softcapped     cap(g, limit) * sigmoid(g) * cap(u, up_limit), with cap(v, c) = c * tanh(v / c)
    """

    kind: Literal["silu", "gelu_tanh", "clamped_silu", "clamped_swish", "relu2", "softcapped"] = "silu"
    limit: float = float("inf")
    alpha: float = 1.0
    own_up_limit: float | None = None

    @property
    def up_limit(self) -> float:
        return self.limit if self.own_up_limit is None else self.own_up_limit

    @property
    def has_gate(self) -> bool:
        return self.kind != "relu2"

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """The same function in PyTorch."""
        limit, up_limit = self.limit, self.up_limit
        if self.kind == "softcapped":
            return limit * (gate / limit).tanh() * gate.sigmoid() * up_limit * (up / up_limit).tanh()
        if self.kind == "relu2":
            return up.relu().square()
        if self.kind.startswith("clamped"):
            gate, up = gate.clamp(max=limit), up.clamp(-up_limit, up_limit)
        if self.kind == "gelu_tanh":
            return torch.nn.functional.gelu(gate, approximate="tanh") * up
        if self.kind == "clamped_swish":
            return (up + 1) * gate * torch.sigmoid(self.alpha * gate)
        return torch.nn.functional.silu(gate) * up


@dataclass(frozen=True)
class Placement:
    """Where a layer runs. Zero and empty mean: every core and NUMA node that the process may use."""

    threads: int = 0
    pools: int = 0
    numa_nodes: Sequence[int] = ()


def _as_bytes(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.stride(-1) != 1:
        matrix = matrix.clone(memory_format=torch.contiguous_format)
    return matrix.view(torch.uint8)


class PackedExperts:
    """Construction reserves the memory. Before the first forward, store every matrix, or borrow it if `plain`."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Activation | None = None,
        has_bias: bool = False,
        placement: Placement | None = None,
        weight_format: LayerFormat | None = None,
        plain: bool = False,
        products: str = "auto",
    ) -> None:
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = activation or Activation()
        self.has_bias = has_bias
        self.plain = plain
        self.products = checked_products(products)
        self.placement = placement or Placement()
        self.weight_format = weight_format or WeightFormat()
        self.core = _core.Layer(
            experts=num_experts,
            hidden=hidden_size,
            intermediate=intermediate_size,
            activation=self.activation.kind,
            limit=self.activation.limit,
            up_limit=self.activation.up_limit,
            alpha=self.activation.alpha,
            has_bias=has_bias,
            threads=self.placement.threads,
            pools=self.placement.pools,
            numa_nodes=self.placement.numa_nodes,
            formats=[self.weight_format.of(projection).for_core() for projection in ("gate", "up", "down")],
            plain=plain,
            int8_products=products == "int8",
        )
        self.preactivation_width: int = self.core.preactivation_width
        # Ops take the layer as a tensor: compiled code then serves every layer, and a graph that
        # saved the handle keeps the weights alive.
        layer_id = next(_layer_ids)
        _layers[layer_id] = self.core
        with torch.inference_mode(False):
            self.handle = torch.tensor(layer_id, device="cpu")
        vars(self.handle)["layer"] = self.core

    @property
    def projections(self) -> tuple[Projection, ...]:
        return ("gate", "up", "down") if self.activation.has_gate else ("up", "down")

    @property
    def nbytes(self) -> int:
        return self.core.bytes

    def shape_of(self, projection: Projection) -> tuple[int, int]:
        """(out, in), as in `torch.nn.Linear`."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        return (hidden, intermediate) if projection == "down" else (intermediate, hidden)

    def store(self, expert: int, projection: Projection, weight: torch.Tensor) -> None:
        """Pack one `[out, in]` matrix of any float dtype and strides, quantised to the format. No reference is kept."""
        weight = as_core_float(f"the {projection} weight", weight)
        self.core.store(expert, projection, share(weight if 1 in weight.stride() else weight.contiguous()))

    def borrow(self, projection: Projection, stack: torch.Tensor) -> None:
        """Use a BF16 `[experts, out, in]` where it lies, and keep it alive. Every call reads its current values."""
        self.core.borrow(projection, capsule := share(stack))
        vars(self.handle)[projection] = capsule  # in place of the last one, and for as long as a graph may use it

    def store_codes(
        self,
        expert: int,
        projection: Projection,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zero_points: torch.Tensor | None = None,
        *,
        factors: torch.Tensor | None = None,
        column_groups: torch.Tensor | None = None,
    ) -> None:
        """Pack a quantised matrix as it is.

        `codes` are the bytes of each row, the low nibble first; an INT4 code is its value plus the zero point, or plus
        8. `scales` and the uint8 `zero_points` have one element for each group. NVFP4's scales are multiplied by
        `factors`, one for the matrix or for each row. A reordered format needs the group of each column.
        """
        if scales.dtype != (dtype := SCALE_DTYPES[self.weight_format.of(projection).scale_type]):
            raise TypeError(f"the scales of the {projection} weight must be {dtype}, not {scales.dtype}")
        factors = None if factors is None else factors.float().reshape(-1, 1).expand(len(codes), 1).clone()
        parts = (None if part is None else _as_bytes(part) for part in (codes, scales, zero_points, factors))
        groups = None if column_groups is None else column_groups.long().contiguous()
        self.core.store_codes(expert, projection, *map(share, (*parts, groups)))

    def store_gguf(
        self, expert: int, projection: Projection, rows: torch.Tensor, codebook: torch.Tensor | None = None
    ) -> None:
        """Pack `[out, bytes]` of a GGUF tensor as they are. The format and any `codebook` must be those of its type."""
        self.core.store_gguf(expert, projection, *(share(part) for part in (rows, codebook) if part is not None))

    def store_bias(self, expert: int, projection: Projection, bias: torch.Tensor) -> None:
        self.core.store_bias(expert, projection, share(as_core_float(f"the {projection} bias", bias)))

    def unpack(self, expert: int, projection: Projection) -> torch.Tensor:
        """The BF16 `[out, in]` matrix that the kernels multiply by."""
        weight = torch.empty(self.shape_of(projection), dtype=torch.bfloat16, device="cpu")
        self.core.unpack(expert, projection, share(weight))
        return weight

    def unpack_bias(self, expert: int, projection: Projection) -> torch.Tensor:
        return torch.tensor(self.core.bias(expert, projection), dtype=torch.float32, device="cpu")

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        names = ("num_experts", "hidden_size", "intermediate_size", "activation", "has_bias", "placement")
        return {name: getattr(self, name) for name in names}

    def empty_bf16(self) -> "PackedExperts":
        return PackedExperts(**self._settings())

    def without_weights(self) -> "PackedExperts":
        """For calls that bring every expert's weights."""
        return _without_weights(self._settings())

    def take_over(self, other: "PackedExperts") -> None:
        """From now on, hold the weights of `other`. Copies, and graphs that were built before, keep the old ones."""
        vars(self).update(vars(other))

    def __copy__(self) -> "PackedExperts":
        """Shares the memory, which nothing writes once it is complete."""
        twin = object.__new__(PackedExperts)
        twin.take_over(self)
        return twin

    def __deepcopy__(self, memo: Any) -> "PackedExperts":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """The packed bytes as they are. Each pool has a slice of them, so the number of pools goes along."""
        if self.plain:
            return _without_weights, (self._settings(),)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            segments = [torch.frombuffer(part, dtype=torch.uint8) if part else None for part in self.core.segments()]
        placement = Placement(self.placement.threads, len(segments) - 1)
        settings = self._settings() | {
            "placement": placement,
            "weight_format": self.weight_format,
            "products": self.products,
        }
        return _unpickle, (_core.PACKED_LAYOUT_VERSION, settings, segments)


def _without_weights(settings: dict[str, Any]) -> PackedExperts:
    return PackedExperts(**settings, plain=True)


def _with_gaps(packed: PackedExperts, segments: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    *slices, biases = segments
    spread: list[torch.Tensor | None] = []
    for pool, old in enumerate(slices):
        assert old is not None
        new = torch.zeros(len(packed.core.segments()[pool]), dtype=torch.uint8)
        source = target = 0
        for length, gap in packed.core.runs(pool) * packed.num_experts:
            new[target : target + length] = old[source : source + length]
            source, target = source + length, target + length + gap
        spread.append(new)
    return [*spread, biases]


def _unpickle(version: int, settings: dict[str, Any], segments: list[torch.Tensor | None]) -> PackedExperts:
    packed = PackedExperts(**settings)
    if version == LAYOUT_WITHOUT_GAPS:
        version, segments = version + 1, _with_gaps(packed, segments)
    sizes = [0 if segment is None else len(segment) for segment in segments]
    if version != _core.PACKED_LAYOUT_VERSION or sizes != [len(part) for part in packed.core.segments()]:
        raise ValueError("these experts were pickled in another packed layout: use save_pretrained to keep a model")
    with tempfile.TemporaryFile() as file:
        offsets = []
        for segment in segments:
            offsets.append(file.seek(-(-file.tell() // SEGMENT_ALIGNMENT) * SEGMENT_ALIGNMENT))
            if segment is not None:
                file.write(segment.cpu().numpy().data)
        file.truncate()
        packed.core.map(file.fileno(), offsets)
    return packed


def layer_of(handle: torch.Tensor) -> Any:
    layer = _layers.get(int(handle))
    if layer is None:
        raise RuntimeError("the packed experts of this call have been freed")
    return layer
