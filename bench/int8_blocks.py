"""Simulate ways to round rows to 8 bits, on a pretrained model's own activations and gradients.

    python bench/int8_blocks.py

The weights are INT8 with a scale for each row, and count as exact. The table gives the error of a product's rows in
percent, for the median and the worst layer, and the share of blocks that are multiplied twice.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from pretrained import make_batches, parse
from torch import Tensor
from transformers import AutoModelForCausalLM

from kt_kernel.base._printing import print_table

PRODUCTS = ("gate and up", "down", "down, backward", "gate and up, backward")
# The values that share a scale, and the mean code under which a block's remainders are multiplied too.
SCHEMES = ((64, 0), (128, 0), (256, 0), (512, 0), (256, 4), (256, 6), (256, 8), (256, 12))


def rounded(rows: Tensor, depth: int, least_mean: int) -> tuple[Tensor, Tensor]:
    blocks = rows.unflatten(1, (-1, depth))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    codes = (blocks / scales).round()
    twice = codes.abs().mean(2, keepdim=True) < least_mean
    return (torch.where(twice, (128 * blocks / scales).trunc() / 128, codes) * scales).flatten(1), twice


def operands(experts: Any, x: Tensor, ids: Tensor, grad_y: Tensor) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Both sides of each expert's products. Going backward, the weights' scales are part of the rows."""
    for expert in ids.unique():
        tokens = (ids == expert).any(1)
        matrices = experts.gate_up_proj[expert], experts.down_proj[expert]
        inward_scales, down_scales = scales = [matrix.abs().amax(1) / 127 for matrix in matrices]
        inward, down = ((matrix / scale[:, None]).round() for matrix, scale in zip(matrices, scales, strict=True))
        both = (x[tokens] @ inward.T * inward_scales).requires_grad_()
        hidden = experts.act_fn(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1]
        (grad_both,) = torch.autograd.grad(hidden, both, grad_y[tokens] * down_scales @ down)
        yield [
            (x[tokens], inward.T * inward_scales),
            (hidden.detach(), down.T * down_scales),
            (grad_y[tokens] * down_scales, down),
            (grad_both * inward_scales, inward),
        ]


def main() -> None:
    options = parse(None)
    batch = make_batches(options)[0][0]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    calls = []
    for experts in [module for name, module in model.named_modules() if name.endswith(".experts")][1::4]:
        experts.register_forward_hook(lambda module, inputs, y: calls.append((module, inputs[0], inputs[1], y)))
    loss = model(inputs_embeds=model.get_input_embeddings()(batch).requires_grad_(), labels=batch).loss
    grads = torch.autograd.grad(loss, [call[3] for call in calls])

    errors, shares = defaultdict(list), defaultdict(list)
    for (experts, x, ids, _), grad_y in zip(calls, grads, strict=True):
        of_rows = defaultdict(list)
        for products in operands(experts, x.detach(), ids, grad_y):
            for product, (rows, weights) in zip(PRODUCTS, products, strict=True):
                rows = rows[rows.any(1)]
                norms = (rows @ weights).norm(dim=1)
                for scheme in SCHEMES:
                    values, twice = rounded(rows, *scheme)
                    of_rows[scheme, product].append(((values - rows) @ weights).norm(dim=1) / norms)
                    shares[scheme].append(twice.flatten().float())
        for key, parts in of_rows.items():
            errors[key].append(100 * float(torch.cat(parts).square().mean().sqrt()))

    table = []
    for scheme in SCHEMES:
        cells = [f"{statistics.median(errors[scheme, p]):.2f} / {max(errors[scheme, p]):.2f}" for p in PRODUCTS]
        table.append((*scheme, *cells, f"{torch.cat(shares[scheme]).mean():.1%}"))
    print_table(("block", "twice under", *PRODUCTS, "twice"), table)


if __name__ == "__main__":
    main()
