"""DeepSeek-V4's `compress_kv`, which pools each group of tokens into one key. It is recognised by what it computes."""

import functools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kt_kernel.models.dense._forwards import Function, Names
from kt_kernel.models.dense._trials import agree, trial_values
from kt_kernel.ops.dense._pooling import pool_groups
from kt_kernel.ops.dense._threads import Threads

# Only a cache reads the function's last two results. A compressor without one says so among the keyword arguments
# that transformers hands down.
UNCACHED = "kt_moe_uncached"


def _pool(threads: Threads, overlaps: bool, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and their positions. `counts` has the tokens up to each position, of which padding is none."""
    values, gates, bias, counts = tensors
    present = counts.diff() > 0
    if not present.all():
        order = (~present).argsort(stable=True)[..., None].expand_as(values)
        values, gates = (one.masked_fill(~present[..., None], 0).gather(1, order) for one in (values, gates))
    keys = pool_groups(values, gates, bias, overlaps, threads)
    return keys, (torch.arange(keys.shape[1], device="cpu") * len(bias)).expand(len(keys), -1)


@functools.cache
def _pools_as_usual(stock: Function, overlap_groups: int) -> bool:
    (values, gates), bias = trial_values(2, 2, 8, 4).bfloat16(), trial_values(3, 4)
    counts = torch.tensor([[0, 0, 1, 2, 2, 3, 4, 5, 6], [*range(9)]], device="cpu")
    ours = _pool(Threads(1), bool(overlap_groups), values, gates, bias, counts)
    return agree(lambda: stock(values, gates, bias, counts, overlap_groups=overlap_groups)[:2], ours, 0.02)


def _covers(values: Tensor, gates: Tensor, bias: Tensor, counts: Tensor) -> bool:
    if not all(one.is_cpu and one.dtype == torch.bfloat16 and one.shape == values.shape for one in (values, gates)):
        return False
    fits = values.numel() > 0 and bias.shape[1:] == values.shape[2:]
    return fits and counts.shape == (len(values), values.shape[1] + 1) and not counts[:, 0].any()


def _compress(stock: Function, threads: Threads, *args: Tensor, **kwargs: Any) -> object:
    overlap = kwargs.get("overlap_groups", 0)
    is_usual = kwargs.get(UNCACHED) and len(args) == 4 and overlap in (0, 1)
    if is_usual and _covers(*args) and _pools_as_usual(stock, overlap):
        return *_pool(threads, bool(overlap), *args), None, None
    return stock(*args, **kwargs)


def our_pooling(threads: Threads, names: Names) -> Names:
    """For `with_globals`."""
    return {"compress_kv": partial(_compress, names["compress_kv"], threads)} if "compress_kv" in names else {}
