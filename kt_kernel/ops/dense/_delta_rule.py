"""All that a gated delta layer does between its projections, as one op: convolution, rule and gated norm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._tensors import as_core_float, empty, restored, share
from kt_kernel.ops.dense._linear import in_places
from kt_kernel.ops.dense._operands import refuse_second_derivative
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
# Returns the output, the final state and the states saved for backward. Those that are not asked for are empty.
torch.library.define("kt_moe::delta_rule", f"({_CALL}, bool returns_state, bool trains) -> (Tensor, Tensor, Tensor)")
# Returns the gradient of each tensor of the call that is `wanted`.
torch.library.define(
    "kt_moe::delta_rule_backward",
    f"({_CALL}, Tensor saved, Tensor grad_output, Tensor? grad_final_state, bool[] wanted) -> Tensor[]",
)


class _Sizes(NamedTuple):
    batch: int
    length: int
    key_heads: int
    value_heads: int
    key_width: int
    value_width: int

    @classmethod
    def of(cls, inputs: _Tensors, key_heads: int) -> "_Sizes":
        batch, length, value_heads = inputs.beta.shape
        value_width = inputs.norm_weight.shape[0]
        key_width = (inputs.taps.shape[1] - value_heads * value_width) // (2 * key_heads)
        return cls(batch, length, key_heads, value_heads, key_width, value_width)

    def results(self, returns_state: bool, trains: bool) -> tuple[tuple[int, ...], ...]:
        state = self.value_heads, self.key_width, self.value_width
        saved = (self.length - 1) // _core.DELTA_SAVED_EVERY * self.batch
        return (
            (self.batch, self.length, self.value_heads * self.value_width),
            (self.batch if returns_state else 0, *state),
            (saved if trains else 0, *state),
        )

    def by_head(self, rows: Tensor) -> Tensor:
        return rows.view(self.batch * self.length, self.key_heads, rows.shape[-1] // self.key_heads)

    def split(self, mixed: Tensor, gate: Tensor | None) -> Sequence[Tensor]:
        """Views of the queries, keys, values and gates, each [tokens, key heads, width]."""
        key, values = self.key_width, self.value_heads // self.key_heads * self.value_width
        if gate is None:
            return self.by_head(mixed).split([key, key, values, values], -1)
        parts = mixed.split([self.key_heads * width for width in (key, key, values)], -1)
        return [self.by_head(part) for part in (*parts, gate)]


def _states(states: Tensor | None) -> Any:
    return None if states is None else share(states.contiguous().flatten(0, 1))


def _shared(sizes: _Sizes, tensors: Sequence[Tensor | None]) -> list[Any]:
    """In the order of `kt::delta::Tensors`."""
    mixed: Any
    mixed, gate, *others, state = (None if tensor is None else tensor.contiguous() for tensor in tensors)
    return [*map(share, (*sizes.split(mixed, gate), *others)), _states(state)]


def _shared_inputs(sizes: _Sizes, inputs: _Tensors) -> list[Any]:
    return _shared(sizes, inputs._replace(taps=inputs.taps[None], norm_weight=inputs.norm_weight[None]))


@torch.library.impl("kt_moe::delta_rule", "cpu")
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = _Tensors(*arguments[:_COUNT])
    key_heads, activation, epsilon, threads, returns_state, trains = arguments[_COUNT:]
    sizes = _Sizes.of(inputs, key_heads)
    dtypes = inputs.mixed.dtype, torch.float32, torch.float32
    output, final_state, saved = map(empty, sizes.results(returns_state, trains), dtypes)
    _core.delta_rule(
        runtime_of(threads),
        _shared_inputs(sizes, inputs),
        activation,
        epsilon,
        _states(saved if trains else None),
        share(sizes.by_head(output)),
        _states(final_state if returns_state else None),
    )
    return output, final_state, saved


@torch.library.register_fake("kt_moe::delta_rule")
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = _Tensors(*arguments[:_COUNT])
    output, final_state, saved = _Sizes.of(inputs, arguments[_COUNT]).results(*arguments[-2:])
    return inputs.mixed.new_empty(output), inputs.beta.new_empty(final_state), inputs.beta.new_empty(saved)


@torch.library.impl("kt_moe::delta_rule_backward", "cpu")
def _backward(*arguments: Any) -> list[Tensor]:
    inputs = _Tensors(*arguments[:_COUNT])
    key_heads, activation, epsilon, threads, saved, grad_output, grad_final_state, wanted = arguments[_COUNT:]
    sizes = _Sizes.of(inputs, key_heads)
    # The kernel always writes the first four. It leaves the weights' gradients in parts, one for each owner.
    parts = (), (), (), (), (sizes.batch,), (sizes.batch * key_heads,), (), ()
    grads = [
        empty((*part, *tensor.shape), tensor.dtype) if tensor is not None and (want or index < 4) else None
        for index, (tensor, part, want) in enumerate(zip(inputs, parts, wanted, strict=True))
    ]
    _core.delta_rule_backward(
        runtime_of(threads),
        _shared_inputs(sizes, inputs),
        activation,
        epsilon,
        _states(saved),
        share(sizes.by_head(grad_output.contiguous())),
        _states(grad_final_state),
        _shared(sizes, grads),
    )
    found = zip(grads, parts, wanted, strict=True)
    return [sum(grad[1:], grad[0].clone()) if part else grad for grad, part, want in found if want and grad is not None]


@torch.library.register_fake("kt_moe::delta_rule_backward")
def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, want in zip(arguments[:_COUNT], arguments[-1], strict=True) if want]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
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
torch.library.register_autograd("kt_moe::delta_rule_backward", refuse_second_derivative)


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
