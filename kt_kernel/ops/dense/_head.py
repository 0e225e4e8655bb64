"""The output head and its softmax, a block of tokens at a time, so that the whole logits never exist."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import in_places, op, set_derivative
from kt_kernel.ops._tensors import Allocate, empty, share_rows
from kt_kernel.ops.dense._linear import LAYER_SCHEMA, Layer, split_layer
from kt_kernel.ops.dense._threads import runtime_of

IGNORED = -100

_BLOCK_BYTES = 160 << 20
_ROW_MULTIPLE = 256


class Scores(NamedTuple):
    """For each token, and zero for an ignored one. Only the first has a gradient."""

    log_probability: Tensor  # of the label
    entropy: Tensor
    mean_logit: Tensor
    best: Tensor  # the most likely label


_CALL = f"Tensor x, {LAYER_SCHEMA}, Tensor labels, float logit_scale, float cap"


def _blocks(layer: Layer, labels: Tensor) -> Iterator[tuple[Layer, slice, Tensor]]:
    """Of the tokens that have a label: the layer with a seed of the block's own, their ranks and their places."""
    tokens = (labels != IGNORED).nonzero().flatten()
    most = min(_BLOCK_BYTES // (layer.shape[0] * layer.dtype.itemsize), 4 * _ROW_MULTIPLE)
    step = max(most // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
    for first in range(0, len(tokens), step):
        block = slice(first, min(first + step, len(tokens)))
        yield layer if layer.seed is None else layer._replace(seed=layer.seed + first), block, tokens[block]


def _rows(x: Tensor, tokens: Tensor) -> Tensor:
    first, last = int(tokens[0]), int(tokens[-1])
    return x[first : last + 1] if last - first + 1 == len(tokens) else x[tokens]


def _new_scores(labels: Tensor) -> Scores:
    return Scores(*(torch.zeros_like(labels, dtype=dtype) for dtype in (*[torch.float32] * 3, torch.int64)))


def _score(layer: Layer, logits: Tensor, labels: Tensor, softmax: Sequence[float], weights: Tensor | None) -> Scores:
    """With `weights`, the logits become the gradient of the weighted log-probabilities."""
    scores = _new_scores(labels)
    (rows, targets, factors), (scale, cap) = share_rows(logits, labels, weights), softmax
    _core.score_tokens(runtime_of(layer.threads), rows, targets, scale, cap, factors, share_rows(*scores))
    return scores


@op("head", f"({_CALL}, bool finds_grads) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
def _forward(new: Allocate, x: Tensor, *arguments: Any) -> Iterator[tuple[Tensor, ...]]:
    """The scores, and the gradient of each token's log-probability with respect to its row of `x`.

    Backward only scales those rows, so a frozen head finds them now. Any other head computes the logits again.
    """
    head, (labels, *softmax, finds_grads) = split_layer(arguments)
    scores, row_grads = _new_scores(labels), new((x.shape[0] if finds_grads else 0, x.shape[1]), torch.float32)
    yield *scores, row_grads
    done = 0
    for layer, block, tokens in _blocks(head, labels):
        logits, projected = layer.forward(_rows(x, tokens))
        weights = torch.ones_like(tokens, dtype=torch.float32) if finds_grads else None
        for whole, part in zip(scores, _score(layer, logits, labels[tokens], softmax, weights), strict=True):
            whole[tokens] = part
        if finds_grads:
            layer.backward(None, projected, logits, [row_grads[block], None, None, None, None])
        del logits  # so that the next block takes its memory
        done = block.stop
    row_grads[done:] = 0


@op("head_backward", f"({_CALL}, Tensor row_grads, Tensor grad, bool[] wanted) -> Tensor[]")
def _backward(new: Allocate, x: Tensor, *arguments: Any) -> Iterator[list[Tensor]]:
    head, (labels, *softmax, row_grads, grad, wanted) = split_layer(arguments)
    grads = head.gradients(x.shape[0], x.dtype, wanted, new)
    yield [grad.zero_() for grad in grads if grad is not None]
    for layer, block, tokens in _blocks(head, labels):
        grad_x = empty((len(tokens), x.shape[1]), torch.float32) if wanted[0] else None
        if len(row_grads):
            torch.mul(row_grads[block], grad[tokens, None], out=grad_x)
        else:
            logits, projected = layer.forward(rows := _rows(x, tokens))
            _score(layer, logits, labels[tokens], softmax, grad[tokens])
            layer.backward(rows, projected, logits, [grad_x, *grads[1:]], adds=True)
            del logits
        if grad_x is not None:
            grads[0].index_copy_(0, tokens, empty(grad_x.shape, x.dtype).copy_(grad_x))


def _differentiate(grad: Tensor, wanted: Sequence[bool], *kept: Any) -> Sequence[Tensor | None]:
    return in_places(torch.ops.kt_moe.head_backward(*kept, grad, wanted[:5]), wanted)


set_derivative("head", lambda results, *call: (*call[:-1], results[-1]), _differentiate)


def score_labels(x: Tensor, head: Layer, labels: Tensor, logit_scale: float = 1.0, cap: float = 0.0) -> Scores:
    """In the shape of `labels`, which has one for each row of `x`. Tokens labelled `IGNORED` cost nothing.

    The softmax is over `logit_scale` times the head's result, or with a `cap` over `cap` times the tanh of that.
    """
    if labels.shape.numel() != x.shape[:-1].numel():
        raise ValueError(f"there are {labels.numel()} labels for {x.shape[:-1].numel()} tokens")
    is_frozen = not any(tensor is not None and tensor.requires_grad for tensor in head.parameters)
    finds_grads = is_frozen and x.requires_grad and torch.is_grad_enabled()
    flat = labels.to("cpu", torch.int64).flatten().contiguous()
    *scores, _ = torch.ops.kt_moe.head(x.reshape(-1, x.shape[-1]), *head, flat, logit_scale, cap, finds_grads)
    return Scores(*(score.view(labels.shape) for score in scores))
