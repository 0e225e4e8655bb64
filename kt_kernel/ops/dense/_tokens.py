"""The RMS norm, and the rotary embedding, which has no gradient for its angles."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from kt_kernel import _core
from kt_kernel.ops._decoding import one_op
from kt_kernel.ops._library import op, refuse_second_derivative, set_derivative
from kt_kernel.ops._tensors import Allocate, share_rows
from kt_kernel.ops.dense._attention import by_token
from kt_kernel.ops.dense._threads import Threads, runtime_of

MOST_DECODED_ROWS = 512  # Some families normalise each head of a token by itself.

# `x` is [tokens, heads, width] in both ops.


@op("rms_norm", "(Tensor x, Tensor? grad_y, Tensor weight, float offset, float epsilon, int[] threads) -> Tensor")
def _normalise(new: Allocate, x: Tensor, grad_y: Tensor | None, weight: Tensor, *settings: Any) -> Iterator[Tensor]:
    """It becomes its own backward when it is given `grad_y`."""
    yield (result := new(x.shape, x.dtype))
    offset, epsilon, threads = settings
    _core.rms_norm(runtime_of(threads), (*share_rows(weight), offset, epsilon), *share_rows(x, grad_y, result))


@op(
    "rotate",
    "(Tensor x, Tensor cosines, Tensor sines, bool interleaved, bool inverse, bool trailing, int[] threads) -> Tensor",
)
def _rotate(new: Allocate, x: Tensor, *rotation: Any) -> Iterator[Tensor]:
    yield (result := new(x.shape, x.dtype))
    cosines, sines, *form, threads = rotation
    _core.rotate(runtime_of(threads), (*share_rows(cosines, sines), *form), *share_rows(x, result))


def _differentiate_norm(grad_y: Tensor, wanted: Sequence[bool], *call: Any) -> Sequence[Tensor | None]:
    x, earlier_grad, weight, offset, epsilon, threads = call
    if earlier_grad is not None:
        refuse_second_derivative()
    grad_weight = None
    if wanted[2]:
        normalised = torch.ops.kt_moe.rms_norm(x, None, torch.ones_like(weight), 0.0, epsilon, threads)
        grad_weight = normalised.mul_(grad_y).reshape(-1, len(weight)).sum(0).to(weight.dtype)
    return torch.ops.kt_moe.rms_norm(x, grad_y, weight, offset, epsilon, threads), None, grad_weight


def _differentiate_rotation(grad: Tensor, _: Sequence[bool], *rotation: Any) -> Sequence[Tensor]:
    cosines, sines, interleaved, inverse, *rest = rotation
    return [torch.ops.kt_moe.rotate(grad, cosines, sines, interleaved, not inverse, *rest)]


set_derivative("rms_norm", lambda y, *call: call, _differentiate_norm, is_cheap=True)
set_derivative("rotate", lambda y, x, *rotation: rotation, _differentiate_rotation, is_cheap=True)


def rms_norm(x: Tensor, weight: Tensor, offset: float, epsilon: float, threads: Threads, groups: int = 1) -> Tensor:
    """Over each of `groups` equal parts of the last dimension, times `offset + weight`, in the dtype of `x`."""
    if x.dim() == 4 and x.stride(1) < x.stride(2):  # transformers' heads, which would have to be copied
        return rms_norm(x.transpose(1, 2), weight, offset, epsilon, threads, groups).transpose(1, 2)
    rows = x.reshape(-1, x.shape[-2] if x.dim() > 3 and groups == 1 else groups, x.shape[-1] // groups)
    return torch.ops.kt_moe.rms_norm(rows, None, weight, offset, epsilon, threads.key).view(x.shape)


@one_op
def decode_norm(x: Tensor, weight: Tensor, offset: float, epsilon: float, threads: Threads) -> Tensor:
    """`rms_norm` for an `x` that `is_decoding`, and a contiguous weight."""
    return from_dlpack(_core.decode_norm(threads.runtime, to_dlpack(x), to_dlpack(weight), offset, epsilon))


def rotate(
    x: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool, threads: Threads, trailing: bool = False
) -> Tensor:
    """`x` is [batch, heads, length, width], and the angles are [batch or 1, length, pairs].

    Pair i is columns i and pairs + i of the result, and of `x` too unless it is `interleaved`. Later columns are kept.
    With `trailing`, the pairs are the last columns instead, and lie in the result as they do in `x`.
    """
    angles = [tensor.detach().flatten(0, 1) for tensor in (cosines, sines)]
    rotated = torch.ops.kt_moe.rotate(by_token(x), *angles, interleaved, False, trailing, threads.key)
    return rotated.unflatten(0, (x.shape[0], -1)).transpose(1, 2)
