"""The layer as functional `torch.library` ops with fake kernels, and the one autograd node for any use of it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from kt_kernel import _core
from kt_kernel.ops import _library, _step
from kt_kernel.ops._adapters import Adapters
from kt_kernel.ops._in_backward import NO_ACCUMULATION, Spent, updater_of
from kt_kernel.ops._kept import Result, Runner, keeping
from kt_kernel.ops._library import in_places, op
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._recomputation import Recomputation
from kt_kernel.ops._step import Call, Rule
from kt_kernel.ops._tensors import Allocate, empty_like, restored
from kt_kernel.ops._trained import TrainedCall

_CALL = (
    "Tensor handle, Tensor x, Tensor expert_ids, Tensor routing_weights, "
    "Tensor? a0, Tensor? b0, Tensor? a1, Tensor? b1, Tensor? a2, Tensor? b2, Tensor? seed, "
    "float[] scales, int layout, float dropout"
)
_CALL_LENGTH = 14


def _call(arguments: tuple[Any, ...]) -> Call:
    _, x, expert_ids, routing_weights, *adapters, seed, scales, layout, dropout = arguments[:_CALL_LENGTH]
    return Call(x, expert_ids, routing_weights, adapters, scales, layout, dropout, seed)


def _arguments(call: Call) -> tuple[object, ...]:
    """The inverse of `_call`, less the handle."""
    inputs = call.x, call.expert_ids, call.routing_weights
    return *inputs, *call.adapters, call.seed, call.scales, call.layout, call.dropout


@op("forward", f"({_CALL}, int preactivation_width, bool needs_output) -> (Tensor, Tensor, Tensor)")
def _forward(new: Allocate, *arguments: Any) -> Iterator[tuple[Tensor, ...]]:
    call, width = _call(arguments)._replace(needs_output=arguments[-1]), arguments[-2]
    output, saved = new(call.x.shape, call.x.dtype), _step.empty_saved(call, width, new)
    yield output, *saved
    _step.forward(arguments[0], call, saved if width else None, output)


@op(
    "backward",
    f"({_CALL}, str rule, Tensor preactivations, Tensor lora_products, Tensor grad_output, bool[] wanted) -> Tensor[]",
)
def _backward(new: Allocate, *arguments: Any) -> Iterator[list[Tensor]]:
    """The gradients of x, of the routing weights and of each wanted adapter."""
    call, (rule, *saved, grad_output, wanted) = _call(arguments), arguments[_CALL_LENGTH:]
    grads: list[Tensor | None] = [new(tensor.shape, tensor.dtype) for tensor in (call.x, call.routing_weights)]
    grads += _step.empty_gradients(call, wanted, new)
    yield [grad for grad in grads if grad is not None]
    _step.backward(arguments[0], call, saved, grad_output, rule, grads)


def _run_on_host(experts: PackedExperts, call: Call, trains: bool) -> Result:
    """A `Runner` that goes through the ops, so that `torch.compile` keeps the layer in its graph."""
    handle, width = experts.handle, experts.preactivation_width if trains else 0
    output, *saved = torch.ops.kt_moe.forward(handle, *_arguments(call), width, call.needs_output)
    return output, (call.x, call.expert_ids, call.routing_weights, handle, *saved), _backward_on_host


def _backward_on_host(call: Call, kept: Sequence[Any], grad: Tensor, rule: Rule, wanted: list[bool]) -> list[Any]:
    handle, *saved = kept[3:]
    grads = torch.ops.kt_moe.backward(handle, *_arguments(call), rule, *saved, grad, wanted)
    return in_places(grads, [True, True, *wanted])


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
        output, kept, run_backward = runner(experts, call, trains)
        if trains:
            _library.save(ctx, *adapters, seed, *stacks, *kept)  # the stacks, so that autograd sees if they change
            ctx.run_backward, ctx.options, ctx.rule = run_backward, options, rule
            ctx.wanted = [adapter is not None and adapter.requires_grad for adapter in adapters]
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[object, ...]:
        scales, layout, dropout, trained = ctx.options
        stacks = trained.stacks if trained else ()
        if stacks and any(isinstance(stack.grad, Spent) for stack in stacks):
            raise RuntimeError(NO_ACCUMULATION)
        saved = tuple(_library.saved(ctx))
        adapters, seed, kept = saved[:6], saved[6], saved[7 + len(stacks) :]
        targets = [_target(stack) for stack in stacks]
        trained = trained and trained._replace(targets=targets)
        call = Call(kept[0], kept[1], kept[2], adapters, scales, layout, dropout, seed, trained)
        grad_x, grad_routing, *grads = ctx.run_backward(call, kept, grad_output, ctx.rule, ctx.wanted)
        for place, (stack, target) in enumerate(zip(stacks, targets, strict=True)):
            if not isinstance(target, Tensor | None):
                stack.grad, targets[place] = Spent(stack), None
        return *[None] * 5, grad_x, None, grad_routing, *grads, None, *targets


def refuse_second_derivative(*_: object) -> None:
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
    recomputation: Recomputation | None = None,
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
    runner = runner or _run_on_host
    runner = keeping(recomputation.shorten(runner) if recomputation else runner, experts)
    output = _Layer.apply(runner, experts, (scales, layout, dropout, trained), rule, trains, *inputs)
    return restored(output, x.shape, x.dtype)
