"""All that a gated delta layer does between its projections, as one op: convolution, rule and gated norm."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import in_places, op
from kt_kernel.ops._tensors import Allocate, as_core_float, restored, share
from kt_kernel.ops.dense._threads import Threads, runtime_of

GATES = ("silu", "sigmoid")
WIDTH_MULTIPLE = _core.RANK_MULTIPLE


class _Tensors(NamedTuple):
    """The arguments of `delta_rule`, or their gradients."""

    mixed: Tensor
    gate: Tensor | None
    log_decay: Tensor
    beta: Tensor
    taps: Tensor
    norm_weight: Tensor
    history: Tensor | None
    state: Tensor | None


_COUNT = len(_Tensors._fields)
_CALL = (
    "Tensor mixed, Tensor? gate, Tensor log_decay, Tensor beta, Tensor taps, Tensor norm_weight, Tensor? history, "
    "Tensor? state, int key_heads, str activation, float epsilon, int[] threads"
)


def _states(states: Tensor | None) -> object:
    return None if states is None else share(states.contiguous().flatten(0, 1))


class _Call:
    """The arguments that both ops begin with, and the `rest`."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.inputs = inputs = _Tensors(*arguments[:_COUNT])
        self.key_heads, self.activation, self.epsilon, self.threads, *self.rest = arguments[_COUNT:]
        self.batch, self.length, self.value_heads = inputs.beta.shape
        self.values = self.value_heads * inputs.norm_weight.shape[0]  # the channels of all value heads
        self.key_width = (inputs.taps.shape[1] - self.values) // (2 * self.key_heads)

    def by_head(self, rows: Tensor) -> Tensor:
        return rows.view(self.batch * self.length, self.key_heads, rows.shape[-1] // self.key_heads)

    def _split(self, mixed: Tensor, gate: Tensor | None) -> Sequence[Tensor]:
        """Views of the queries, keys, values and gates, each [tokens, key heads, width]."""
        key, values = self.key_width, self.values // self.key_heads
        if gate is None:
            return self.by_head(mixed).split([key, key, values, values], -1)
        parts = mixed.split([self.key_heads * width for width in (key, key, values)], -1)
        return [self.by_head(part) for part in (*parts, gate)]

    def shared(self, tensors: Sequence[Tensor | None]) -> list[object]:
        """The inputs or their gradients, in the order of `kt::delta::Tensors`."""
        mixed: Any
        mixed, gate, *others, state = (None if tensor is None else tensor.contiguous() for tensor in tensors)
        return [*map(share, (*self._split(mixed, gate), *others)), _states(state)]

    def for_core(self, saved: Tensor | None) -> tuple[_core.Runtime, list[object], str, float, object]:
        inputs = self.inputs._replace(taps=self.inputs.taps[None], norm_weight=self.inputs.norm_weight[None])
        return runtime_of(self.threads), self.shared(inputs), self.activation, self.epsilon, _states(saved)


@op("delta_rule", f"({_CALL}, bool returns_state, bool trains) -> (Tensor, Tensor, Tensor)")
def _forward(new: Allocate, *arguments: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The output, the final state and the states saved for backward. Those that are not asked for are empty."""
    call = _Call(arguments)
    returns_state, trains = call.rest
    state = call.value_heads, call.key_width, call.values // call.value_heads
    output = new((call.batch, call.length, call.values), call.inputs.mixed.dtype)
    final_state = new((call.batch if returns_state else 0, *state), torch.float32)
    saved = new(((call.length - 1) // _core.DELTA_SAVED_EVERY * call.batch if trains else 0, *state), torch.float32)
    yield output, final_state, saved
    results = share(call.by_head(output)), _states(final_state if returns_state else None)
    _core.delta_rule(*call.for_core(saved if trains else None), *results)


@op(
    "delta_rule_backward",
    f"({_CALL}, Tensor saved, Tensor grad_output, Tensor? grad_final_state, bool[] wanted) -> Tensor[]",
)
def _backward(new: Allocate, *arguments: Any) -> Iterator[list[Tensor]]:
    call = _Call(arguments)
    saved, grad_output, grad_final_state, wanted = call.rest
    grads = [
        new(tensor.shape, tensor.dtype) if tensor is not None and (want or index < 4) else None
        for index, (tensor, want) in enumerate(zip(call.inputs, wanted, strict=True))
    ]  # the kernel always writes the first four
    yield [grad for grad, want in zip(grads, wanted, strict=True) if want and grad is not None]
    # The kernel leaves the gradients of the taps and the norm's weight in parts, one for each owner.
    owners = zip(grads[4:6], (call.batch, call.batch * call.key_heads), strict=True)
    parts = [None if grad is None else new((count, *grad.shape), grad.dtype) for grad, count in owners]
    given = share(call.by_head(grad_output.contiguous())), _states(grad_final_state)
    _core.delta_rule_backward(*call.for_core(saved), *given, call.shared([*grads[:4], *parts, *grads[6:]]))
    for grad, part in zip(grads[4:6], parts, strict=True):
        if grad is not None and part is not None:
            grad.copy_(sum(part[1:], part[0]))


def _keep(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_COUNT], output[2])
    ctx.options, ctx.output_shape = inputs[_COUNT:-2], output[0].shape
    ctx.mark_non_differentiable(*output[2 if inputs[-2] else 1 :])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_output: Tensor | None, grad_final_state: Tensor | None, _: Any) -> tuple[Any, ...]:
    *inputs, saved = ctx.saved_tensors
    if grad_output is None:
        grad_output = inputs[0].new_zeros(ctx.output_shape)
    wanted = ctx.needs_input_grad
    grads = torch.ops.kt_moe.delta_rule_backward(
        *inputs, *ctx.options, saved, grad_output, grad_final_state, wanted[:_COUNT]
    )
    return tuple(in_places(grads, wanted))


torch.library.register_autograd("kt_moe::delta_rule", _differentiate, setup_context=_keep)


def delta_rule(
    mixed: Tensor,
    gate: Tensor | None,
    log_decay: Tensor,
    beta: Tensor,
    taps: Tensor,
    norm_weight: Tensor,
    history: Tensor | None = None,
    state: Tensor | None = None,
    *,
    threads: Threads,
    key_heads: int,
    activation: str = "silu",
    epsilon: float = 1e-6,
    returns_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output, [batch, length, value heads x value width] in the dtype of `mixed`, and the final state in FP32.

    mixed             [batch, length, channels]: all queries, keys, then values, before the convolution
    gate              as the output. Without it, `mixed` has each key head's query, key, values and gates together
    log_decay, beta   [batch, length, value heads]
    taps              [taps, channels], always with all queries, keys, then values. The last tap is a token's own
    norm_weight       [value width]
    history           [batch, taps - 1, channels], in the order of `taps`: the convolution's earlier inputs
    state             [batch, value heads, key width, value width]
    """
    floats = [None if t is None else t.float() for t in (log_decay, beta, taps, norm_weight, history, state)]
    tensors = as_core_float("mixed", mixed), None if gate is None else as_core_float("gate", gate), *floats
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    output, final_state, _ = torch.ops.kt_moe.delta_rule(
        *tensors, key_heads, activation, epsilon, threads.key, returns_state, trains
    )
    return restored(output, output.shape, mixed.dtype), final_state if returns_state else None
