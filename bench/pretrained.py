"""Fine-tune pretrained weights on real text with kt-moe, and with stock transformers + PEFT from the same start.

    python bench/pretrained.py
    python bench/pretrained.py --weights bf16,fp8,int8,int4,mxfp4 --no-stock

The text is the Python language reference that ships with Python. Some of its topics are held out whole.
The exit status is 1 if a held-out loss does not fall, or if the BF16 run's curve leaves the stock one.
"""

import argparse
import gc
import random
import statistics
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import kt_kernel
from kt_kernel.base._json import write_json
from kt_kernel.base._machine import choose_dtype, cpu_name
from kt_kernel.base._printing import print_table, say

STOCK = "stock"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass
class Outcome:
    before: float
    after: float
    curve: list[float]
    tokens_per_second: float


def make_batches(options: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Training and held-out [batches, sequences, length]. Topics repeat paragraphs; each is used once."""
    names = sorted(topics)
    random.Random(0).shuffle(names)
    tokenizer, seen, parts = AutoTokenizer.from_pretrained(options.model), set(), []
    for chosen, batches in ((names[::5], options.eval_batches), (names, options.steps)):
        paragraphs = dict.fromkeys(p for name in chosen for p in topics[name].split("\n\n") if p not in seen)
        seen.update(paragraphs)
        ids = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False)["input_ids"])
        windows, count = ids.unfold(0, options.length, options.length), batches * options.batch_size
        if count > len(windows):
            sys.exit(f"{count} sequences are needed, and the text has {len(windows)} of {options.length} tokens")
        order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
        parts.append(windows[order[:count]].view(batches, options.batch_size, options.length))
    return parts[1], parts[0]


def build(engine: str, options: argparse.Namespace, products: str = "auto", gguf: str | None = None) -> Any:
    """`engine` is STOCK or a weight format. With adapters on the experts alone, all learning passes through them."""
    dtype = choose_dtype(options.stock_dtype if engine == STOCK else options.dtype)[0]
    config = peft.LoraConfig(
        r=options.rank,
        lora_alpha=2 * options.rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"] if options.attention else [],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    if engine == STOCK:
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype), config)
        if options.stock_checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
    else:
        base = kt_kernel.from_pretrained(gguf or options.model, weights=engine, products=products, dtype=dtype)
        model = kt_kernel.get_peft_model(base, config)
    draw_adapters(model, 0)
    return model


def draw_adapters(model: Any, seed: int) -> None:
    source = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_A" in name:
            bound = parameter.shape[1] ** -0.5
            parameter.data.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=source))
        elif "lora_B" in name:
            parameter.data.zero_()


def loss_of(model: Any, batch: torch.Tensor) -> torch.Tensor:
    return model(input_ids=batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: Any, batches: torch.Tensor) -> float:
    return statistics.mean(loss_of(model.eval(), batch).item() for batch in batches)


def fine_tune(engine: str, training: torch.Tensor, held_out: torch.Tensor, options: argparse.Namespace) -> Outcome:
    gc.collect()
    model = build(engine, options)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.learning_rate, fused=True)
    before, curve, seconds = held_out_loss(model, held_out), [], []
    model.train()
    for batch in tqdm(training, desc=engine, unit="step", leave=False):
        start = time.perf_counter()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        curve.append(loss.item())
    return Outcome(before, held_out_loss(model, held_out), curve, training[0].numel() / statistics.median(seconds))


def faults(outcomes: dict[str, Outcome], tolerance: float) -> list[str]:
    found = [f"{name}: the held-out loss did not fall" for name, run in outcomes.items() if not run.after < run.before]
    if STOCK in outcomes and "bf16" in outcomes:
        ours, stock = ([run.before, *run.curve, run.after] for run in (outcomes["bf16"], outcomes[STOCK]))
        gap = float((torch.tensor(ours) / torch.tensor(stock) - 1).abs().max())
        say("largest gap", f"{gap:.2%} between bf16's losses and stock's")
        if not gap <= tolerance:
            found.append(f"bf16 is further than {tolerance:.2%} from stock")
    return found


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=GRANITE)
    add("--weights", default="bf16", help="the experts' formats, with commas between")
    add("--no-stock", action="store_true", help="skip the run of stock transformers + PEFT")
    add("--stock-checkpointing", action="store_true", help="stock keeps no W + BA for backward: less RAM, more time")
    add("--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="of our side's dense layers")
    add("--stock-dtype", choices=("float32", "bfloat16"), default="float32")
    add("--attention", action="store_true", help="adapt attention's projections too")
    add("--steps", type=int, default=8)
    add("--batch-size", type=int, default=2)
    add("--length", type=int, default=128, help="tokens in a sequence")
    add("--eval-batches", type=int, default=4)
    add("--rank", type=int, default=8)
    add("--learning-rate", type=float, default=1e-3)
    add("--tolerance", type=float, default=0.02, help="on the relative gap between two losses")
    add("--json", type=Path, help="also write the figures here")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    training, held_out = make_batches(options)
    say(
        "machine",
        f"{cpu_name()}, {kt_kernel.isa()} tier; stock in {options.stock_dtype}, threads: {torch.get_num_threads()}",
    )
    say("model", options.model)
    say("text", f"{options.steps} steps of {training[0].numel()} tokens; {held_out.numel()} tokens held out")
    engines = options.weights.split(",") + [STOCK] * (not options.no_stock)
    outcomes = {engine: fine_tune(engine, training, held_out, options) for engine in engines}

    curves = zip(*(run.curve for run in outcomes.values()), strict=True)
    print_table(("step", *outcomes), [(i, *(f"{x:.4f}" for x in losses)) for i, losses in enumerate(curves, 1)])
    rows = [(name, f"{r.before:.4f}", f"{r.after:.4f}", f"{r.tokens_per_second:,.1f}") for name, r in outcomes.items()]
    print_table(("run", "held-out before", "after", "tokens/s"), rows)
    if options.json:
        write_json(options.json, {"version": 1, "runs": {name: asdict(run) for name, run in outcomes.items()}})
    found = faults(outcomes, options.tolerance)
    for fault in found:
        say("FAILED", fault)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
