"""Defines our `torch.library` ops and their derivatives. `custom_op` would cost time in every call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from kt_kernel.ops._recipes import note_recipe, put_together, take_apart
from kt_kernel.ops._tensors import empty

Kernel = Callable[..., Iterator[object]]


def op(name: str, schema: str) -> Callable[[Kernel], Kernel]:
    """Defines `torch.ops.kt_moe.<name>` by a generator, which gets an `Allocate` and then the op's arguments.

    The generator yields its results, and then fills them. The fake kernel, which tracing runs, stops at the yield.
    An op whose name ends in `_backward` has no derivative.
    """

    def define(kernel: Kernel) -> Kernel:
        def run(*arguments: object) -> object:
            (results,) = kernel(empty, *arguments)
            return results

        def fake(*arguments: object) -> object:
            like = next(argument for argument in arguments if isinstance(argument, Tensor))
            return next(kernel(partial(_fake_empty, like), *arguments))

        torch.library.define(f"kt_moe::{name}", schema)
        torch.library.impl(f"kt_moe::{name}", "cpu", run)
        torch.library.register_fake(f"kt_moe::{name}", fake)
        if name.endswith("_backward"):
            torch.library.register_autograd(f"kt_moe::{name}", refuse_second_derivative)
        return kernel

    return define


def _fake_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=dtype) if strides else like.new_empty(shape, dtype=dtype)


def set_derivative(
    name: str,
    keep: Callable[..., Sequence[Any]],
    backward: Callable[..., Sequence[Any]],
    is_cheap: bool | Callable[..., bool] = False,
) -> None:
    """For an op of which only the first result has a gradient.

    `backward(grad, wanted, *keep(results, *arguments))` gives the gradients of the first arguments. With
    `is_cheap`, or where `is_cheap(*arguments)`, the op may be run again to save memory: see `_recipes.py`.
    """

    def setup_context(ctx: Any, inputs: tuple[object, ...], output: Tensor | tuple[Tensor, ...]) -> None:
        save(ctx, *keep(output, *inputs))
        if is_cheap(*inputs) if callable(is_cheap) else is_cheap:
            note_recipe(ctx, getattr(torch.ops.kt_moe, name), inputs)
        ctx.set_materialize_grads(False)
        if not isinstance(output, Tensor):
            ctx.mark_non_differentiable(*output[1:])

    def differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        grads = () if grad is None else backward(grad, ctx.needs_input_grad, *saved(ctx))
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))

    torch.library.register_autograd(f"kt_moe::{name}", differentiate, setup_context=setup_context)


def refuse_second_derivative(*_: object) -> NoReturn:
    raise RuntimeError("kt-moe's dense layers have no second derivative: load the model with dense_kernels=False")


def save(ctx: Any, *values: object) -> None:
    """`save_for_backward` for tensors and other values alike."""
    ctx.outline, tensors = take_apart(values)
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    return put_together(ctx.outline, ctx.saved_tensors)


def in_places(grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """An op returns only the gradients that are wanted. This puts None in place of the others."""
    given = list(grads)
    return [given.pop(0) if want else None for want in wanted]
