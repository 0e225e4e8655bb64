"""`kt-moe bench`: one layer's forward and backward, beside its peers and the machine's limit; then a whole step."""

from argparse import Namespace
from dataclasses import asdict, fields
from importlib import import_module

import torch

from kt_kernel import _core
from kt_kernel.base._json import write_json
from kt_kernel.base._machine import cpu_name
from kt_kernel.base._printing import print_table, say
from kt_kernel.benchmark._device import DeviceResult, describe, open_device, time_placements
from kt_kernel.benchmark._layer import OURS, Result, Sweep
from kt_kernel.benchmark._shapes import Shape, parse_shape
from kt_kernel.benchmark._stopwatch import PARTS
from kt_kernel.benchmark._whole_step import StepResult, measure_steps
from kt_kernel.cli._options import ENGINES
from kt_kernel.models._small_files import load_config

_VERSION = 1


def _print_results(results: list[Result]) -> None:
    def against_ours(result: Result) -> str:
        case = result.shape, result.tokens, result.threads
        ours = [r.seconds for r in results if r.engine == OURS and (r.shape, r.tokens, r.threads) == case]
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


def _print_steps(results: list[StepResult]) -> None:
    rows = [
        (
            *(r.model, r.layers, r.vocabulary, r.tokens, f"{1e3 * r.seconds:,.1f}", f"{r.tokens / r.seconds:,.0f}"),
            *(f"{r.shares[part]:.1%}" if r.shares[part] else "-" for part in PARTS),
        )
        for r in results
    ]
    print_table(("model", "layers", "vocabulary", "tokens", "ms", "tokens/s", *PARTS), rows)


def _on_device(options: Namespace, sweep: Sweep, shapes: list[Shape]) -> list[DeviceResult]:
    say("device", describe(device := open_device(options.device)))
    results = [result for shape in shapes for result in time_placements(sweep, shape, device)]
    header = ("shape", "experts on", "tokens", "resident", "streamed", "ms", "tokens/s", "error")
    rows = [
        (
            *(r.shape, r.placement, r.tokens, r.resident, r.streamed),
            *(f"{1e3 * r.seconds:,.2f}", f"{r.tokens / r.seconds:,.0f}", f"{r.error:.2%}"),
        )
        for r in results
    ]
    print_table(header, rows, text_columns=2)
    return results


def run(options: Namespace) -> int:
    shapes = [parse_shape(text) for text in dict.fromkeys(options.shapes)]
    if options.model and OURS not in options.engines:
        raise ValueError(f"--model needs {OURS} among the --engines")
    if options.device:
        if options.plot or options.engines != ENGINES or options.dtype != "auto":
            raise ValueError("--device times only kt-moe's layer, so it takes no --engines, --dtype or --plot")
        options.engines = [OURS]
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
    sweep = Sweep(**{field.name: getattr(options, field.name) for field in fields(Sweep)})
    for shape in shapes:
        sweep.check_memory(shape)

    machine = f"{cpu_name()}, {_core.isa()} tier"
    say("machine", machine)
    say("layer", f"forward and backward, rank {options.rank}, kt-moe's experts in {options.weights}")
    products = _core.products() if options.products == "auto" else options.products
    say("products", products)
    if set(options.engines) - {OURS}:
        say("peers", sweep.peer_dtype_reason)
    for (threads, pools), rates in sweep.ceilings.items():
        peaks = f"{rates['flops'] / 1e9:,.0f} GFLOP/s, {rates['bytes'] / 1e9:,.1f} GB/s"
        say("ceilings", f"{peaks} (threads: {threads}, pools: {pools})")

    results: list[Result] = []
    steps: list[StepResult] = []
    placements = _on_device(options, sweep, shapes) if options.device else []
    torch_threads = torch.get_num_threads()
    try:
        try:
            for shape in [] if options.device else shapes:
                results += sweep.measure(shape)
        finally:  # What was measured before an error or an interruption is printed too.
            if results:
                _print_results(results)
        if options.step and not options.device and OURS in options.engines:
            counts = f"threads: {max(sweep.threads)}, pools: {max(sweep.pools)}"
            say("whole step", f"rank {options.rank} on every linear layer and expert ({counts})")
            steps += measure_steps(sweep, options.model, shapes)
    finally:
        torch.set_num_threads(torch_threads)
        if steps:
            _print_steps(steps)

    rows = [asdict(result) | {"fraction_of_limit": result.fraction_of_limit} for result in results]
    if options.json:
        report = {
            "version": _VERSION,
            "machine": {"cpu": cpu_name(), "tier": _core.isa(), "torch": torch.__version__},
            "settings": {
                "rank": options.rank,
                "weights": options.weights,
                "products": products,
                "peer_dtype": str(sweep.peer_dtype),
            },
            "shapes": [asdict(shape) for shape in shapes],
            "ceilings": [{"threads": t, "pools": p, **rates} for (t, p), rates in sweep.ceilings.items()],
            "results": rows,
            "steps": [asdict(step) for step in steps],
            "placements": [asdict(result) for result in placements],
        }
        write_json(options.json, report)
        say("figures", str(options.json))
    if plotting:
        plotting.draw(rows, machine, options.plot)
        say("plot", str(options.plot))
    return 0
