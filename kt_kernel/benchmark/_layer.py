"""Times one layer's forward and backward, beside its peers and the machine's limit."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from tqdm.auto import tqdm

from kt_kernel import _core
from kt_kernel.base._machine import choose_dtype, count_threads_and_pools
from kt_kernel.benchmark import _engines
from kt_kernel.benchmark._engines import Batch, Layer
from kt_kernel.benchmark._shapes import Shape
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._memory import require_memory
from kt_kernel.ops._store import Placement

OURS = "kt-moe"
_SHORTEST_ROUND = 0.05
# Weights this small are taken to stay in cache, so that memory sets no limit.
_CACHED_BYTES = 32e6
# Above these the answer is wrong, not just rounded.
_LARGEST_ERROR = {"bf16": 0.02, "fp8": 0.15, "int8": 0.05, "int4": 0.4, "mxfp4": 0.4}
# Copies of the weights at a step's peak. PEFT also forms BA, W + BA and their gradients.
_COPIES = {OURS: 1, "pytorch": 1, "peft": 4}


@dataclass
class Result:
    """`pools` is None for the peers. Their limit is that of kt-moe on as many threads, with the fastest pool count."""

    shape: str
    tokens: int
    engine: str
    threads: int
    pools: int | None
    seconds: float
    limit_seconds: float
    bound: str
    error: float

    @property
    def fraction_of_limit(self) -> float:
        return self.limit_seconds / self.seconds


def limit(
    shape: Shape, rank: int, ids: torch.Tensor, expert_bytes: float, ceilings: dict[str, float]
) -> tuple[float, str]:
    """The seconds that no step can beat, and whether compute or memory sets them.

    A frozen weight takes a multiply-add a row in each direction; an adapter's takes a third, for its own gradient.
    Each expert that gets a token is read once in each direction.
    """
    adapter_weights = rank * (2 * shape.hidden + 3 * shape.intermediate)
    compute = 2 * ids.numel() * (2 * shape.expert_weights + 3 * adapter_weights) / ceilings["flops"]
    read = len(ids.unique()) * expert_bytes
    memory = 2 * read / ceilings["bytes"] if read > _CACHED_BYTES else 0.0
    return max((compute, "compute"), (memory, "memory"))


def require_right(error: float, shape: Shape, weights: str) -> None:
    if not error <= _LARGEST_ERROR[weights]:
        raise RuntimeError(f"kt-moe's answer on {shape.name} is wrong: its relative error is {error:.3g}")


def median_seconds(step: Callable[[], object], rounds: int) -> float:
    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        return (time.perf_counter() - start) / repeats

    repeats = math.ceil(_SHORTEST_ROUND / timed(1))
    return statistics.median(timed(repeats) for _ in range(rounds))


@dataclass
class Sweep:
    """The cases of a benchmark. `dtype` is that of the peers, and of a whole step's dense layers."""

    engines: Sequence[str]
    tokens: list[int]
    threads: list[int]
    pools: list[int]
    rank: int
    weights: str
    products: str
    dtype: str
    rounds: int

    def __post_init__(self) -> None:
        self.peer_dtype, self.peer_dtype_reason = choose_dtype(self.dtype, has_dense_kernels=False)
        cores, nodes = count_threads_and_pools()
        self.threads = self.threads or sorted({max(cores // 2, 1), cores})
        self.pools = self.pools or sorted({1, nodes})

    def expert_bytes(self, shape: Shape) -> float:
        return FORMATS[self.weights].expert_bytes(shape.hidden, shape.intermediate)

    def check_memory(self, shape: Shape) -> None:
        for name in self.engines:
            each = self.expert_bytes(shape) if name == OURS else self.peer_dtype.itemsize * shape.expert_weights
            advice = "choose other --engines, or fewer experts in a custom shape"
            require_memory(_COPIES[name] * shape.experts * each, f"{name} on {shape.name}", advice)

    @cached_property
    def ceilings(self) -> dict[tuple[int, int], dict[str, float]]:
        """The machine's FLOP/s and bytes/s, by threads and pools."""
        return {counts: _core.measure_ceilings(*counts) for counts in itertools.product(self.threads, self.pools)}

    def measure(self, shape: Shape) -> list[Result]:
        cases = [
            (name, threads, pools)
            for threads, name in itertools.product(self.threads, self.engines)
            for pools in (self.pools if name == OURS else [None])
        ]
        layer, shown = Layer(shape, self.rank), tqdm(cases, desc=shape.name, leave=False, delay=1, disable=None)
        return sorted((result for case in shown for result in self._time(layer, *case)), key=lambda r: r.tokens)

    def _time(self, layer: Layer, name: str, threads: int, pools: int | None) -> Iterator[Result]:
        shape = layer.shape
        gc.collect()
        torch.set_num_threads(threads)
        if pools is None:
            engine = getattr(_engines, name)(layer, self.peer_dtype)
        else:
            engine = _engines.kt_moe(layer, Placement(threads, pools), self.weights, self.products)
        rates = [self.ceilings[threads, count] for count in ([pools] if pools else self.pools)]
        for tokens in self.tokens:
            batch = Batch.draw(shape, tokens, engine.dtype)
            error = _engines.relative_error(layer, batch, engine.step(batch))
            if name == OURS:
                require_right(error, shape, self.weights)
            seconds = median_seconds(partial(engine.step, batch), self.rounds)
            floor = min(limit(shape, layer.rank, batch.ids, self.expert_bytes(shape), rate) for rate in rates)
            yield Result(shape.name, tokens, name, threads, pools, seconds, *floor, error)
