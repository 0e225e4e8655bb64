"""The extension.

A `Capsule` is a DLPack capsule of a host tensor, or None. `Fields` are those of a C++ struct, in a list or tuple and in
their order; None stands for the default struct. The header that declares a struct states its contract.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

Capsule: TypeAlias = Any
Fields: TypeAlias = Sequence[Any] | None

RANK_MULTIPLE: int
DELTA_SAVED_EVERY: int
MAX_HEAD_WIDTH: int
MAX_RANK: int
MAX_SLOTS: int
MOMENT_BLOCK: int
PACKED_LAYOUT_VERSION: int

def isa() -> str: ...
def products() -> str: ...
def int8_products_pay() -> bool: ...
def available_isas() -> list[str]: ...
def force_isa(name: str) -> None:
    """Layers built from now on use this tier; an empty name returns to the default."""

def describe_machine(threads: int = 0, pools: int = 0, numa_nodes: Sequence[int] = ()) -> dict[str, Any]:
    """Keys: hwloc (bool), nodes ({node: one usable CPU of each core}), cpu_quota (cores, or None),
    pools (a list of {nodes, threads}), affinities (the CPUs of each thread), pins (false on a simulated machine)."""

def measure_ceilings(threads: int = 0, pools: int = 0) -> dict[str, float]:
    """Keys: flops (the active tier's peak) and bytes (reads from memory), each for one second."""

def start_profile() -> None: ...
def stop_profile() -> tuple[dict[str, tuple[int, float, int, int]], int]:
    """{stage: (calls, seconds, FLOPs, weight bytes)}, and the scratch bytes."""

def available_memory() -> int: ...
def empty(shape: Sequence[int], strides: Sequence[int], dtype: str) -> Capsule: ...
def recycled_memory() -> dict[str, int]:
    """Bytes behind `empty`. Keys: live, peak, cached."""

def release_recycled_memory() -> None: ...

class Runtime:
    def __init__(self, threads: int, pools: int) -> None: ...

class AdamWStep:
    def __init__(self, weights: Capsule, codes: Capsule, exponents: Capsule, settings: Fields) -> None: ...
    def run(self, runtime: Runtime, gradients: Capsule) -> None: ...

class Format:
    bits: int
    def unpadded_bytes(self, outputs: int, inputs: int) -> int: ...
    def __init__(
        self, code: str, scale_type: str, group_rows: int, group_columns: int, zero_points: bool, reordered: bool
    ) -> None: ...

class WeightStore:
    """See cpp/weights/store.h. The constructor makes a linear layer's, whose one projection is "linear"."""

    bytes: int
    def __init__(self, format: Format, outputs: int, inputs: int, threads: int, pools: int) -> None: ...
    def store(self, expert: int, projection: str, weight: Capsule) -> None: ...
    def store_codes(self, expert: int, projection: str, matrix: Fields) -> None: ...
    def store_gguf(self, expert: int, projection: str, rows: Capsule, codebook: Capsule) -> None: ...
    def store_bias(self, expert: int, projection: str, bias: Capsule) -> None: ...
    def unpack(self, expert: int, projection: str, weight: Capsule) -> None: ...
    def unpack_bias(self, expert: int, projection: str) -> list[float]: ...
    def segments(self) -> list[memoryview]:
        """Each pool's bytes, then the biases. The views do not keep the store alive."""
    def map(self, file: int, offsets: Sequence[int]) -> None: ...
    def require_complete(self) -> None: ...

class Layer:
    preactivation_width: int
    weights: WeightStore
    def __init__(
        self,
        *,
        experts: int,
        hidden: int,
        intermediate: int,
        activation: str,
        limit: float,
        up_limit: float,
        alpha: float,
        has_bias: bool,
        threads: int,
        pools: int,
        numa_nodes: Sequence[int],
        formats: Sequence[Format] = ...,  # of gate, up and down
        plain: bool = False,
        int8_products: bool = False,
    ) -> None: ...
    def borrow(self, projection: str, stack: Capsule) -> None: ...
    def forward(self, inputs: Fields, output: Capsule, saved: Fields) -> None: ...
    def backward(self, inputs: Fields, saved: Fields, grad_output: Capsule, rule: str, gradients: Fields) -> None: ...

# These take the arguments of the functions in cpp/dense, less the kernels. python/dense.cpp has `layer`'s fields.
def linear(runtime: Runtime, layer: Fields, x: Capsule, projected: Capsule, y: Capsule) -> None: ...
def linear_backward(
    runtime: Runtime, layer: Fields, x: Capsule, projected: Capsule, grad_y: Capsule, grads: Fields
) -> None: ...
def attention(runtime: Runtime, inputs: Fields, output: Capsule, log_sums: Capsule) -> None: ...
def attention_backward(
    runtime: Runtime, inputs: Fields, output: Capsule, log_sums: Capsule, grad_output: Capsule, grads: Fields
) -> None: ...
def rms_norm(runtime: Runtime, norm: Fields, x: Capsule, grad_y: Capsule, result: Capsule) -> None: ...
def rotate(runtime: Runtime, rotation: Fields, x: Capsule, result: Capsule) -> None: ...
def score_tokens(
    runtime: Runtime, logits: Capsule, labels: Capsule, scale: float, cap: float, weights: Capsule, scores: Fields
) -> None: ...
def delta_rule(
    runtime: Runtime, inputs: Fields, gate: str, epsilon: float, saved: Capsule, output: Capsule, final_state: Capsule
) -> None: ...
def delta_rule_backward(
    runtime: Runtime,
    inputs: Fields,
    gate: str,
    epsilon: float,
    saved: Capsule,
    grad_output: Capsule,
    grad_final_state: Capsule,
    grads: Fields,
) -> None: ...
