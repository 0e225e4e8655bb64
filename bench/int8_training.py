"""Fine-tune pretrained weights with 8-bit products, and the same weights with exact ones, from the same start.

    python bench/int8_training.py
    python bench/int8_training.py --gguf granite-Q4_K_M.gguf

A seed draws the adapters and the order of the text. The cosine is between the adapters' gradients by the two kinds of
product, on one held-out batch, at the start and with the adapters that the exact run ends with. The exit status is 1 if
two held-out losses end further apart than the tolerance.
"""

import argparse
import sys
from typing import Any

import pretrained
import torch
from tqdm.auto import tqdm

import kt_kernel
from kt_kernel.base._machine import cpu_name
from kt_kernel.base._printing import print_table, say


def trained(model: Any) -> list[torch.Tensor]:
    return [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]


def cosine(models: list[Any], adapters: list[torch.Tensor], batch: torch.Tensor) -> float:
    gradients = []
    for model in models:
        load(model, adapters)
        parts = torch.autograd.grad(pretrained.loss_of(model, batch), trained(model))
        gradients.append(torch.cat([part.flatten() for part in parts]).double())
    return float(torch.cosine_similarity(*gradients, dim=0))


def load(model: Any, adapters: list[torch.Tensor]) -> None:
    for parameter, values in zip(trained(model), adapters, strict=True):
        parameter.data.copy_(values)


def fine_tune(model: Any, adapters: list[torch.Tensor], batches: torch.Tensor, rate: float) -> list[torch.Tensor]:
    load(model.train(), adapters)
    optimizer = torch.optim.AdamW(trained(model), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in tqdm(batches, unit="step", leave=False):
        pretrained.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return [parameter.detach().clone() for parameter in trained(model)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--weights", choices=("int8", "int4", "mxfp4"), default="int8", help="what the experts are quantised to")
    source("--gguf", metavar="FILE", help=f"{pretrained.GRANITE} from llama-quantize, in its own types")
    add("--seeds", type=int, nargs="+", default=[0, 1])
    add("--steps", type=int, default=100)
    add("--length", type=int, default=64, help="tokens in a step")
    add("--eval-batches", type=int, default=8, help="of four sequences each")
    add("--learning-rate", type=float, default=5e-4, help="it falls to zero in a straight line")
    add("--tolerance", type=float, default=0.005)
    parser.set_defaults(model=pretrained.GRANITE, dtype="auto", attention=False, rank=8, batch_size=4)
    return parser.parse_args()


def main() -> int:
    options = parse()
    text, held_out = pretrained.make_batches(options)
    say("machine", f"{cpu_name()}, {kt_kernel.isa()} tier; exact products are {kt_kernel.products()}")
    say("text", f"{options.steps} steps of {options.length} tokens; {held_out.numel()} tokens held out")
    weights = "auto" if options.gguf else options.weights
    models = [pretrained.build(weights, options, products, options.gguf) for products in ("auto", "int8")]
    before = [pretrained.held_out_loss(model, held_out) for model in models]
    say("held-out loss", f"{before[0]:.4f} exact and {before[1]:.4f} in 8 bits, before training")
    gaps, rows = [], []
    for seed in options.seeds:
        pretrained.draw_adapters(models[0], seed)
        start = [parameter.detach().clone() for parameter in trained(models[0])]
        order = torch.randperm(4 * options.steps, generator=torch.Generator().manual_seed(seed))[: options.steps]
        ends = [fine_tune(model, start, text.flatten(0, 1)[order, None], options.learning_rate) for model in models]
        exact, rounded = (pretrained.held_out_loss(model, held_out) for model in models)
        cosines = (cosine(models, adapters, held_out[0]) for adapters in (start, ends[0]))
        gaps.append(rounded / exact - 1)
        rows.append((seed, f"{exact:.4f}", f"{rounded:.4f}", f"{gaps[-1]:+.2%}", *(f"{c:.4f}" for c in cosines)))
    print_table(("seed", "exact", "8-bit", "gap", "cosine at the start", "at the end"), rows)
    return 0 if all(abs(gap) <= options.tolerance for gap in gaps) else 1


if __name__ == "__main__":
    sys.exit(main())
