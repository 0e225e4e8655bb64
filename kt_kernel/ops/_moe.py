"""The layer as functional `torch.library` ops, with fake kernels and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from kt_kernel.ops import _step
from kt_kernel.ops._adapters import Adapters
from kt_kernel.ops._packed import PackedExperts, layer_of
from kt_kernel.ops._step import Call, Rule, Saved
from kt_kernel.ops._tensors import empty_like, restored

_CALL = (
    "Tensor handle, Tensor x, Tensor expert_ids, Tensor routing_weights, "
    "Tensor? a0, Tensor? b0, Tensor? a1, Tensor? b1, Tensor? a2, Tensor? b2, Tensor? seed, "
    "float[] scales, int layout, float dropout, str rule"
)
_CALL_TENSORS, _CALL_LENGTH = 11, 15
_ADAPTERS = slice(4, 10)

# A preactivation_width of zero means that no backward follows: nothing is saved.
torch.library.define("kt_moe::forward", f"({_CALL}, int preactivation_width) -> (Tensor, Tensor, Tensor)")
# Returns the gradients of x, of the routing weights and of each wanted adapter.
torch.library.define(
    "kt_moe::backward",
    f"({_CALL}, Tensor preactivations, Tensor lora_products, Tensor grad_output, bool[] wanted) -> Tensor[]",
)


def _call(arguments: tuple[Any, ...]) -> Call:
    _, x, expert_ids, routing_weights, *adapters, seed, scales, layout, dropout, _ = arguments[:_CALL_LENGTH]
    return Call(x, expert_ids, routing_weights, adapters, scales, layout, dropout, seed)


def _plain_saved(call: Call, preactivation_width: int) -> Saved:
    rows = call.expert_ids.numel()
    product_width = _step.product_width(call.adapters) if preactivation_width else 0
    return Saved(
        call.x.new_empty((rows, preactivation_width), dtype=torch.bfloat16),
        call.x.new_empty((rows, product_width), dtype=torch.float32),
    )


@torch.library.impl("kt_moe::forward", "cpu")
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call, width = _call(arguments), arguments[-1]
    saved = _step.empty_saved(call, width) if width else None
    return _step.forward(layer_of(arguments[0]), call, saved), *(saved or _plain_saved(call, 0))


@torch.library.register_fake("kt_moe::forward")
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments)
    return call.x.new_empty(call.x.shape), *_plain_saved(call, arguments[-1])


@torch.library.impl("kt_moe::backward", "cpu")
def _backward(*arguments: Any) -> list[Tensor]:
    rule, preactivations, lora_products, grad_output, wanted = arguments[_CALL_LENGTH - 1 :]
    grads = [empty_like(adapter) if want else None for adapter, want in zip(arguments[_ADAPTERS], wanted, strict=True)]
    saved = Saved(preactivations, lora_products)
    input_grads = _step.backward(layer_of(arguments[0]), _call(arguments), saved, grad_output, rule, grads)
    return [*input_grads, *(grad for grad in grads if grad is not None)]


@torch.library.register_fake("kt_moe::backward")
def _fake_backward(*arguments: Any) -> list[Tensor]:
    call = _call(arguments)
    wanted = [adapter for adapter, want in zip(arguments[_ADAPTERS], arguments[-1], strict=True) if want]
    return [t.new_empty(t.shape) for t in (call.x, call.routing_weights)] + [torch.empty_like(t) for t in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_CALL_TENSORS], *output[1:])
    ctx.options = inputs[_CALL_TENSORS:_CALL_LENGTH]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    result: list[Tensor | None] = [None] * (_CALL_LENGTH + 1)
    if grad_output is not None:
        *tensors, preactivations, lora_products = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[_ADAPTERS])
        result[1], result[3], *grads = torch.ops.kt_moe.backward(
            *tensors, *ctx.options, preactivations, lora_products, grad_output, wanted
        )
        result[_ADAPTERS] = [grads.pop(0) if want else None for want in wanted]
    return tuple(result)


def refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("the expert layer has no second derivative")


torch.library.register_autograd("kt_moe::forward", _differentiate, setup_context=_save)
torch.library.register_autograd("kt_moe::backward", refuse_second_derivative)


def moe(
    experts: PackedExperts,
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    adapters: Adapters | None = None,
    *,
    rule: Rule = "exact",
    dropout: float = 0.0,
) -> Tensor:
    """The routed experts' weighted sum, in the shape and dtype of `x`. All tensors are on the host.

    Gradients reach `x`, `routing_weights` and the adapters. Ids -1 and `num_experts` contribute zero.
    `dropout` masks each adapter's input, element by element.
    """
    rows, expert_ids, routing_weights = _step.normalise(experts.hidden_size, x, expert_ids, routing_weights)
    tensors, scales, layout = (adapters or Adapters()).flatten()
    floats = [t for t in (rows, routing_weights, *tensors) if t is not None]
    # PyTorch would give a custom op's output a tangent of zero.
    if not torch.compiler.is_compiling() and any(unpack_dual(t).tangent is not None for t in floats):
        raise NotImplementedError("the expert layer has no forward-mode derivative")
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in floats)
    output, _, _ = torch.ops.kt_moe.forward(
        experts.handle,
        rows,
        expert_ids,
        routing_weights,
        *tensors,
        _step.draw_seed(dropout),
        scales,
        layout,
        dropout,
        rule,
        experts.preactivation_width if trains else 0,
    )
    return restored(output, x.shape, x.dtype)
