"""The RMS norm, and the rotary embedding, which has no gradient for its angles."""

from typing import Any

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._tensors import empty
from kt_kernel.ops.dense._attention import by_token
from kt_kernel.ops.dense._operands import refuse_second_derivative, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of

# `x` is [tokens, heads, width] in all of these. The first becomes its own backward when it is given `grad_y`.
torch.library.define(
    "kt_moe::rms_norm",
    "(Tensor x, Tensor? grad_y, Tensor weight, float offset, float epsilon, int[] threads) -> Tensor",
)
torch.library.define(
    "kt_moe::rotate",
    "(Tensor x, Tensor cosines, Tensor sines, bool interleaved, bool inverse, int[] threads) -> Tensor",
)


@torch.library.impl("kt_moe::rms_norm", "cpu")
def _normalise(x: Tensor, grad_y: Tensor | None, weight: Tensor, offset: float, epsilon: float, threads: Any) -> Tensor:
    result = empty(x.shape, x.dtype)
    _core.rms_norm(runtime_of(threads), (*share_rows(weight), offset, epsilon), *share_rows(x, grad_y, result))
    return result


@torch.library.impl("kt_moe::rotate", "cpu")
def _rotate(x: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool, inverse: bool, threads: Any) -> Tensor:
    result = empty(x.shape, x.dtype)
    _core.rotate(runtime_of(threads), (*share_rows(cosines, sines), interleaved, inverse), *share_rows(x, result))
    return result


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _keep_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, grad_y, weight, *ctx.settings = inputs
    ctx.is_backward = grad_y is not None
    ctx.save_for_backward(x, weight)


def _differentiate_norm(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.is_backward:
        refuse_second_derivative()
    x, weight = ctx.saved_tensors
    grad_weight = None
    if ctx.needs_input_grad[2]:
        normalised = torch.ops.kt_moe.rms_norm(x, None, torch.ones_like(weight), 0.0, *ctx.settings[1:])
        grad_weight = normalised.mul_(grad_y).flatten(0, 1).sum(0).to(weight.dtype)
    return torch.ops.kt_moe.rms_norm(x, grad_y, weight, *ctx.settings), None, grad_weight, *[None] * 3


def _keep_rotation(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.settings = inputs[3:]


def _differentiate_rotation(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    interleaved, inverse, threads = ctx.settings
    return torch.ops.kt_moe.rotate(grad, *ctx.saved_tensors, interleaved, not inverse, threads), *[None] * 5


torch.library.register_fake("kt_moe::rms_norm", _fake)
torch.library.register_fake("kt_moe::rotate", _fake)
torch.library.register_autograd("kt_moe::rms_norm", _differentiate_norm, setup_context=_keep_norm)
torch.library.register_autograd("kt_moe::rotate", _differentiate_rotation, setup_context=_keep_rotation)


def rms_norm(x: Tensor, weight: Tensor, offset: float, epsilon: float, threads: Threads) -> Tensor:
    """Over the last dimension, times `offset + weight`, in the dtype of `x`."""
    rows = x.reshape(-1, x.shape[-2] if x.dim() > 3 else 1, x.shape[-1])
    return torch.ops.kt_moe.rms_norm(rows, None, weight, offset, epsilon, threads.key).view(x.shape)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool, threads: Threads) -> Tensor:
    """`x` is [batch, heads, length, width], and the angles are [batch or 1, length, pairs].

    Pair i is columns i and pairs + i of the result, and of `x` too unless it is `interleaved`. Later columns are kept.
    """
    angles = [tensor.detach().flatten(0, 1) for tensor in (cosines, sines)]
    rotated = torch.ops.kt_moe.rotate(by_token(x), *angles, interleaved, False, threads.key)
    return rotated.unflatten(0, (x.shape[0], -1)).transpose(1, 2)
