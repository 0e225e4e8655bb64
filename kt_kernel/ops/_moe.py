"""The layer as functional `torch.library` ops with fake kernels, and the one autograd node for any use of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from kt_kernel import _core
from kt_kernel.ops import _step
from kt_kernel.ops._adapters import Adapters
from kt_kernel.ops._in_backward import NO_ACCUMULATION, Spent, updater_of
from kt_kernel.ops._kept import Runner, keeping
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._step import Call, Rule, Saved
from kt_kernel.ops._store import core_of
from kt_kernel.ops._tensors import empty_like, restored
from kt_kernel.ops._trained import TrainedCall

_CALL = (
    "Tensor handle, Tensor x, Tensor expert_ids, Tensor routing_weights, "
    "Tensor? a0, Tensor? b0, Tensor? a1, Tensor? b1, Tensor? a2, Tensor? b2, Tensor? seed, "
    "float[] scales, int layout, float dropout"
)
_CALL_LENGTH = 14
_ADAPTERS = slice(4, 10)

# A preactivation_width of zero means that no backward follows: nothing is saved.
torch.library.define("kt_moe::forward", f"({_CALL}, int preactivation_width) -> (Tensor, Tensor, Tensor)")
# Returns the gradients of x, of the routing weights and of each wanted adapter.
torch.library.define(
    "kt_moe::backward",
    f"({_CALL}, str rule, Tensor preactivations, Tensor lora_products, Tensor grad_output, bool[] wanted) -> Tensor[]",
)


def _call(arguments: tuple[Any, ...]) -> Call:
    _, x, expert_ids, routing_weights, *adapters, seed, scales, layout, dropout = arguments[:_CALL_LENGTH]
    return Call(x, expert_ids, routing_weights, adapters, scales, layout, dropout, seed)


def _arguments(call: Call) -> tuple[Any, ...]:
    """The inverse of `_call`, less the handle."""
    inputs = call.x, call.expert_ids, call.routing_weights
    return *inputs, *call.adapters, call.seed, call.scales, call.layout, call.dropout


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
    return _step.forward(core_of(arguments[0]), call, saved), *(saved or _plain_saved(call, 0))


@torch.library.register_fake("kt_moe::forward")
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments)
    return call.x.new_empty(call.x.shape), *_plain_saved(call, arguments[-1])


@torch.library.impl("kt_moe::backward", "cpu")
def _backward(*arguments: Any) -> list[Tensor]:
    rule, preactivations, lora_products, grad_output, wanted = arguments[_CALL_LENGTH:]
    grads = [empty_like(adapter) if want else None for adapter, want in zip(arguments[_ADAPTERS], wanted, strict=True)]
    saved = Saved(preactivations, lora_products)
    input_grads = _step.backward(core_of(arguments[0]), _call(arguments), saved, grad_output, rule, grads)
    return [*input_grads, *(grad for grad in grads if grad is not None)]


@torch.library.register_fake("kt_moe::backward")
def _fake_backward(*arguments: Any) -> list[Tensor]:
    call = _call(arguments)
    wanted = [adapter for adapter, want in zip(arguments[_ADAPTERS], arguments[-1], strict=True) if want]
    return [t.new_empty(t.shape) for t in (call.x, call.routing_weights)] + [torch.empty_like(t) for t in wanted]


class _OpRunner:
    """On the host, through the ops, so that `torch.compile` keeps the layer in its graph."""

    def forward(self, experts: PackedExperts, call: Call, trains: bool) -> tuple[Tensor, Sequence[Tensor | None]]:
        handle, width = experts.handle, experts.preactivation_width if trains else 0
        output, *saved = torch.ops.kt_moe.forward(handle, *_arguments(call), width)
        return output, (call.x, call.expert_ids, call.routing_weights, handle, *saved)

    def backward(
        self, call: Call, kept: Sequence[Any], grad_output: Tensor, rule: Rule, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        handle, *saved = kept[3:]
        return torch.ops.kt_moe.backward(handle, *_arguments(call), rule, *saved, grad_output, wanted)


def _target(stack: Tensor) -> Tensor | _core.AdamWStep | None:
    """Where a trained stack's gradient goes. Biases are small, and always get a tensor."""
    if not stack.requires_grad:
        return None
    if stack.dim() == 3 and len(stack) and (updater := updater_of(stack)):
        return updater.begin_update(stack)
    return empty_like(stack)


class _Layer(torch.autograd.Function):
    """One node for the whole layer. Autograd has a thread for each device, and would order several as it pleased."""

    @staticmethod
    def forward(
        ctx: Any, runner: Runner, experts: PackedExperts, options: Any, rule: Rule, trains: bool, *tensors: Any
    ) -> Tensor:
        (x, expert_ids, routing_weights, *adapters, seed), stacks = tensors[:10], tensors[10:]
        scales, layout, dropout, trained = options
        call = Call(x, expert_ids, routing_weights, adapters, scales, layout, dropout, seed, trained)
        output, kept = runner.forward(experts, call, trains)
        if trains:
            ctx.save_for_backward(*adapters, seed, *stacks, *kept)  # the stacks, so that autograd sees if they change
            ctx.runner, ctx.options, ctx.rule = runner, options, rule
            ctx.wanted = [adapter is not None and adapter.requires_grad for adapter in adapters]
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        scales, layout, dropout, trained = ctx.options
        stacks = trained.stacks if trained else ()
        if stacks and any(isinstance(stack.grad, Spent) for stack in stacks):
            raise RuntimeError(NO_ACCUMULATION)
        saved = ctx.saved_tensors
        adapters, seed, kept = saved[:6], saved[6], saved[7 + len(stacks) :]
        targets = [_target(stack) for stack in stacks]
        trained = trained and trained._replace(targets=targets)
        call = Call(kept[0], kept[1], kept[2], adapters, scales, layout, dropout, seed, trained)
        grad_x, grad_routing, *grads = ctx.runner.backward(call, kept, grad_output, ctx.rule, ctx.wanted)
        grads = [grads.pop(0) if want else None for want in ctx.wanted]
        for place, (stack, target) in enumerate(zip(stacks, targets, strict=True)):
            if not isinstance(target, Tensor | None):
                stack.grad, targets[place] = Spent(stack), None
        return *[None] * 5, grad_x, None, grad_routing, *grads, None, *targets


def refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("the expert layer has no second derivative")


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
    runner: Runner | None = None,
    trained: TrainedCall | None = None,
) -> Tensor:
    """The routed experts' weighted sum, in the shape and dtype of `x`. Without a `runner`, all are on the host.

    Gradients reach `x`, `routing_weights` and the adapters. Ids -1 and `num_experts` contribute zero.
    `dropout` masks each adapter's input, element by element. `trained` experts get gradients too, and need a runner.
    """
    assert runner is not None or trained is None
    rows, expert_ids, routing_weights = _step.normalise(experts.hidden_size, x, expert_ids, routing_weights)
    tensors, scales, layout = (adapters or Adapters()).flatten()
    stacks = trained.stacks if trained else ()
    floats = [t for t in (rows, routing_weights, *tensors, *stacks) if t is not None]
    if not torch.compiler.is_compiling() and any(unpack_dual(t).tangent is not None for t in floats):
        raise NotImplementedError("the expert layer has no forward-mode derivative")
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in floats)
    inputs = rows, expert_ids, routing_weights, *tensors, _step.draw_seed(dropout), *stacks
    runner = keeping(runner or _OpRunner(), experts)
    output = _Layer.apply(runner, experts, (scales, layout, dropout, trained), rule, trains, *inputs)
    return restored(output, x.shape, x.dtype)
