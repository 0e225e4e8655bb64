"""The indexer of sparse attention, which chooses each query's keys without holding all their scores."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import op
from kt_kernel.ops._tensors import Allocate, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of


@op("select_keys", "(Tensor queries, Tensor keys, Tensor weights, Tensor spans, int budget, int[] threads) -> Tensor")
def _select(
    _: Allocate, queries: Tensor, keys: Tensor, weights: Tensor, spans: Tensor, budget: int, threads: list[int]
) -> Iterator[Tensor]:
    yield (selected := spans.new_empty(*spans.shape[:2], budget, dtype=torch.int32))
    indexer = share_rows(*(tensor.contiguous() for tensor in (queries, keys, weights, spans)))
    _core.select_keys(runtime_of(threads), indexer, *share_rows(selected.view(torch.uint8)))


def select_keys(queries: Tensor, keys: Tensor, weights: Tensor, spans: Tensor, budget: int, threads: Threads) -> Tensor:
    """The `budget` best keys of each query's span, ascending and padded with -1, as int32 [batch, length, budget].

    `queries` is [batch, length, heads, width], `keys` [batch, keys, width] and `weights` [batch, length, heads].
    A key's score is the sum of weight x relu(query . key) over the heads. Of equal scores, the earlier key wins.
    """
    tensors = (
        queries.detach().bfloat16().flatten(0, 1),
        keys.detach().bfloat16(),
        weights.detach().float().flatten(0, 1),
    )
    return torch.ops.kt_moe.select_keys(*tensors, spans, budget, threads.key)
