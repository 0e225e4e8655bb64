"""Train every weight of a pretrained model with kt-moe's lean AdamW, and with stock transformers and FP32 AdamW.

    python bench/pretrained_full.py --json full.json

The text is that of pretrained.py. A side that the JSON file has, with the same settings, is not run again. On Granite
the stock side needs 19 GB. The exit status is 1 if the held-out losses end further apart than the tolerance, or if
stock transformers gets another loss from the saved model.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from pretrained import held_out_loss, loss_of, make_batches
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM

import kt_kernel
from kt_kernel.base._json import write_json
from kt_kernel.base._printing import print_table, say

SIDES = ("stock", "lean", "in-backward")
SETTINGS = ("model", "steps", "batch_size", "length", "eval_batches", "learning_rate")


def stock_optimizers(model: Any) -> list[torch.optim.Optimizer]:
    """One for each parameter, which steps as its gradient arrives: the same arithmetic in 12 bytes instead of 16."""
    optimizers = {parameter: torch.optim.AdamW([parameter], fused=True) for parameter in model.parameters()}

    def update(parameter: torch.Tensor) -> None:
        optimizers[parameter].step()
        parameter.grad = None

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    return list(optimizers.values())


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def peak_bytes() -> int:
    return resident_bytes("VmHWM")


def fine_tune(side: str, folder: str, options: argparse.Namespace) -> dict[str, Any]:
    training, held_out = make_batches(options)
    libraries = resident_bytes()
    if side == "stock":
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        optimizers = stock_optimizers(model)
    else:
        model = kt_kernel.from_pretrained(options.model, dtype=torch.bfloat16).requires_grad_()
        optimizers = [kt_kernel.AdamW(model.parameters(), in_backward=side == "in-backward")]
    before, curve = held_out_loss(model, held_out), []
    for step, batch in enumerate(tqdm(training, desc=side, unit="step", leave=False)):
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = options.learning_rate * min((step + 1) / 4, 1 - step / options.steps)
        loss = loss_of(model.train(), batch)
        loss.backward()
        if side != "stock":
            optimizers[0].step()
            optimizers[0].zero_grad()
        curve.append(loss.item())
    result = {"before": before, "after": held_out_loss(model, held_out), "curve": curve}
    if side != "stock":
        model.save_pretrained(folder)
    return result | {"bytes_per_parameter": (peak_bytes() - libraries) / model.num_parameters()}


def loss_in_stock(folder: str, options: argparse.Namespace) -> float:
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    if any(report.values()):
        raise ValueError(f"stock transformers does not load the saved model whole: {report}")
    return held_out_loss(model, make_batches(options)[1])


def in_own_process(work: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--sides", nargs="+", choices=SIDES, default=SIDES)
    add("--steps", type=int, default=40)
    add("--batch-size", type=int, default=1)
    add("--length", type=int, default=128, help="tokens in a sequence")
    add("--eval-batches", type=int, default=12)
    add("--learning-rate", type=float, default=1e-5, help="it rises for four steps, and falls linearly")
    add("--tolerance", type=float, default=0.01, help="on the relative gap between two held-out losses")
    add("--json", type=Path, help="keeps the figures")
    return parser.parse_args()


def main() -> int:
    options = parse()
    settings = {name: getattr(options, name) for name in SETTINGS}
    kept = json.loads(options.json.read_bytes()) if options.json and options.json.exists() else {}
    runs = kept["runs"] if kept.get("settings") == settings else {}
    for side in (side for side in options.sides if side not in runs):
        with tempfile.TemporaryDirectory() as folder:
            runs[side] = in_own_process(fine_tune, side, folder, options)
            if side == "lean":
                runs[side]["in_stock"] = in_own_process(loss_in_stock, folder, options)
        if options.json:
            write_json(options.json, {"version": 1, "settings": settings, "runs": runs})

    columns = ("before", "after", "in_stock", "bytes_per_parameter")
    rows = [(side, *(f"{run[key]:.4f}" if key in run else "" for key in columns)) for side, run in runs.items()]
    print_table(("side", "held-out before", "after", "loaded by stock", "peak bytes a parameter"), rows)
    ends = [run[key] for run in runs.values() for key in ("after", "in_stock") if key in run]
    say("largest gap", f"{(gap := max(ends) / min(ends) - 1):.2%}")
    return 0 if gap <= options.tolerance and all(run["after"] < run["before"] for run in runs.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
