"""`kt-moe bench`: one layer's forward and backward, beside its peers and the machine's limit; then a whole step."""

import gc
import itertools
import math
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any

import torch
from tqdm.auto import tqdm

from kt_kernel import _core
from kt_kernel.base._machine import choose_dtype, count_threads_and_pools, cpu_name, require_memory
from kt_kernel.base._report import print_table, say, write_json
from kt_kernel.benchmark import _engines
from kt_kernel.benchmark._engines import Batch, Engine, Layer
from kt_kernel.benchmark._shapes import Shape, parse_shape
from kt_kernel.benchmark._whole_step import StepResult, measure_steps, print_steps
from kt_kernel.models._small_files import load_config
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._packed import Placement

_VERSION = 1
_OURS = "kt-moe"
_SHORTEST_ROUND = 0.05
# Weights this small are taken to stay in cache, so that memory sets no limit.
_CACHED_BYTES = 32e6
# Above these the answer is wrong, not just rounded.
_LARGEST_ERROR = {"bf16": 0.02, "fp8": 0.15, "int8": 0.05, "int4": 0.4, "mxfp4": 0.4}
# Copies of the weights at a step's peak. PEFT also forms BA, W + BA and their gradients.
_COPIES = {_OURS: 1, "pytorch": 1, "peft": 4}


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


def limit(shape: Shape, rank: int, ids: torch.Tensor, expert_bytes: float, ceilings: Any) -> tuple[float, str]:
    """The seconds that no step can beat, and whether compute or memory sets them.

    A frozen weight takes a multiply-add a row in each direction; an adapter's takes a third, for its own gradient.
    Each expert that gets a token is read once in each direction.
    """
    adapter_weights = rank * (2 * shape.hidden + 3 * shape.intermediate)
    compute = 2 * ids.numel() * (2 * shape.expert_weights + 3 * adapter_weights) / ceilings["flops"]
    read = len(ids.unique()) * expert_bytes
    memory = 2 * read / ceilings["bytes"] if read > _CACHED_BYTES else 0.0
    return max((compute, "compute"), (memory, "memory"))


def _median_seconds(engine: Engine, batch: Batch, rounds: int) -> float:
    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            engine.step(batch)
        return (time.perf_counter() - start) / repeats

    repeats = math.ceil(_SHORTEST_ROUND / timed(1))
    return statistics.median(timed(repeats) for _ in range(rounds))


class _Bench:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.dtype, self.dtype_reason = choose_dtype(options.dtype, has_dense_kernels=False)
        cores, nodes = count_threads_and_pools()
        self.threads = options.threads or sorted({max(cores // 2, 1), cores})
        self.pools = options.pools or sorted({1, nodes})
        self.ceilings: dict[tuple[int, int], dict[str, float]] = {}

    def expert_bytes(self, shape: Shape) -> float:
        return FORMATS[self.options.weights].expert_bytes(shape.hidden, shape.intermediate)

    def check_memory(self, shape: Shape) -> None:
        for name in self.options.engines:
            each = self.expert_bytes(shape) if name == _OURS else self.dtype.itemsize * shape.expert_weights
            advice = "choose other --engines, or fewer experts in a custom shape"
            require_memory(_COPIES[name] * shape.experts * each, f"{name} on {shape.name}", advice)

    def measure_ceilings(self) -> None:
        for threads, pools in itertools.product(self.threads, self.pools):
            self.ceilings[threads, pools] = _core.measure_ceilings(threads, pools)

    def cases(self) -> list[tuple[str, int, int | None]]:
        return [
            (name, threads, pools)
            for threads, name in itertools.product(self.threads, self.options.engines)
            for pools in (self.pools if name == _OURS else [None])
        ]

    def measure(self, layer: Layer, name: str, threads: int, pools: int | None) -> Iterator[Result]:
        options, shape = self.options, layer.shape
        gc.collect()
        torch.set_num_threads(threads)
        if pools is None:
            engine = getattr(_engines, name)(layer, self.dtype)
        else:
            engine = _engines.kt_moe(layer, Placement(threads, pools), options.weights, options.products)
        rates = [self.ceilings[threads, count] for count in ([pools] if pools else self.pools)]
        for tokens in options.tokens:
            batch = Batch.draw(shape, tokens, engine.dtype)
            error = _engines.relative_error(layer, batch, engine.step(batch))
            if name == _OURS and not error <= _LARGEST_ERROR[options.weights]:
                raise RuntimeError(f"kt-moe's answer on {shape.name} is wrong: its relative error is {error:.3g}")
            seconds = _median_seconds(engine, batch, options.rounds)
            floor = min(limit(shape, layer.rank, batch.ids, self.expert_bytes(shape), rate) for rate in rates)
            yield Result(shape.name, tokens, name, threads, pools, seconds, *floor, error)


def _print_results(results: list[Result]) -> None:
    def against_ours(result: Result) -> str:
        case = result.shape, result.tokens, result.threads
        ours = [r.seconds for r in results if r.engine == _OURS and (r.shape, r.tokens, r.threads) == case]
        return f"{result.seconds / min(ours):.2f}x" if ours else "-"

    header = ("shape", "engine", "tokens", "threads", "pools", "ms", "tokens/s", "time", "of limit", "bound", "error")
    rows = [
        (
            *(r.shape, r.engine, r.tokens, r.threads, r.pools or "-"),
            *(f"{1e3 * r.seconds:,.2f}", f"{r.tokens / r.seconds:,.0f}", against_ours(r)),
            *(f"{r.fraction_of_limit:.2f}", r.bound, f"{r.error:.2%}"),
        )
        for r in results
    ]
    print_table(header, rows, text_columns=2)


def run(options: Namespace) -> int:
    shapes = [parse_shape(text) for text in dict.fromkeys(options.shapes)]
    if options.model and _OURS not in options.engines:
        raise ValueError(f"--model needs {_OURS} among the --engines")
    # Whatever can fail does so before the long part.
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot writes .png, .svg or .pdf, not {options.plot}")
    plotting = options.plot and import_module("kt_kernel.benchmark._plot")
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir():
            raise ValueError(f"{path} is a folder; a file name is needed")
        path.parent.mkdir(parents=True, exist_ok=True)
    if options.model:
        load_config(options.model)
    bench = _Bench(options)
    for shape in shapes:
        bench.check_memory(shape)

    machine = f"{cpu_name()}, {_core.isa()} tier"
    say("machine", machine)
    say("layer", f"forward and backward, rank {options.rank}, kt-moe's experts in {options.weights}")
    products = _core.products() if options.products == "auto" else options.products
    say("products", products)
    if set(options.engines) - {_OURS}:
        say("peers", bench.dtype_reason)
    bench.measure_ceilings()
    for (threads, pools), rates in bench.ceilings.items():
        peaks = f"{rates['flops'] / 1e9:,.0f} GFLOP/s, {rates['bytes'] / 1e9:,.1f} GB/s"
        say("ceilings", f"{peaks} (threads: {threads}, pools: {pools})")

    results: list[Result] = []
    torch_threads = torch.get_num_threads()
    try:
        for shape in shapes:
            layer = Layer(shape, options.rank)
            cases = tqdm(bench.cases(), desc=shape.name, leave=False, delay=1, disable=None)
            found = [result for case in cases for result in bench.measure(layer, *case)]
            results += sorted(found, key=lambda result: result.tokens)
    finally:
        torch.set_num_threads(torch_threads)
        if results:
            _print_results(results)

    steps: list[StepResult] = []
    if options.step and _OURS in options.engines:
        threads, pools = max(bench.threads), max(bench.pools)
        say("whole step", f"rank {options.rank} on every linear layer and expert (threads: {threads}, pools: {pools})")
        try:
            steps += measure_steps(options, shapes, threads, pools)
        finally:
            torch.set_num_threads(torch_threads)
            if steps:
                print_steps(steps)

    rows = [asdict(result) | {"fraction_of_limit": result.fraction_of_limit} for result in results]
    if options.json:
        report = {
            "version": _VERSION,
            "machine": {"cpu": cpu_name(), "tier": _core.isa(), "torch": torch.__version__},
            "settings": {
                "rank": options.rank,
                "weights": options.weights,
                "products": products,
                "peer_dtype": str(bench.dtype),
            },
            "shapes": [asdict(shape) for shape in shapes],
            "ceilings": [{"threads": t, "pools": p, **rates} for (t, p), rates in bench.ceilings.items()],
            "results": rows,
            "steps": [asdict(step) for step in steps],
        }
        write_json(options.json, report)
        say("figures", str(options.json))
    if plotting:
        plotting.draw(rows, machine, options.plot)
        say("plot", str(options.plot))
    return 0
