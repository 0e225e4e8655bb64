"""All that a recurrent layer does between its projections, as one op: convolution, rule and gated norm.

The rule is the gated delta rule, KDA, which is that with a decay for each channel of the keys, or Mamba-2.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._library import in_places, op
from kt_kernel.ops._tensors import Allocate, as_core_float, restored, share, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of

GATES = ("silu", "sigmoid")
WIDTH_MULTIPLE = _core.RANK_MULTIPLE
# Mamba-2 may have one key head for all its values. A thread takes at most this many of them, which its cache can hold.
_SLICE_WIDTH = 256


class _Tensors(NamedTuple):
    """The arguments of `scan`."""

    mixed: Tensor
    gate: Tensor | None
    log_decay: Tensor
    beta: Tensor
    taps: Tensor
    bias: Tensor | None
    decay_weights: Tensor | None
    skip: Tensor | None
    norm_weight: Tensor | None
    history: Tensor | None
    state: Tensor | None


_COUNT = len(_Tensors._fields)
_BY_TOKEN = 4  # The first so many have a row for each token, and the kernel always writes their gradients.
_IN_CHANNELS = ("taps", "bias", "history")
_CALL = (
    "Tensor mixed, Tensor? gate, Tensor log_decay, Tensor beta, Tensor taps, Tensor? bias, Tensor? decay_weights, "
    "Tensor? skip, Tensor? norm_weight, Tensor? history, Tensor? state, "
    "int key_heads, str rule, str activation, float epsilon, int[] threads"
)


def _dense(tensor: Tensor | None) -> object:
    return None if tensor is None else share(tensor.contiguous())


def _states(states: Tensor | None) -> object:
    return None if states is None else share(states.contiguous().flatten(0, 1))


def _by_head(rows: Tensor, heads: int) -> Tensor:
    """From [batch, length, channels] to [tokens, heads, width]. It is a view if `rows` is dense, or a part of such."""
    return rows.flatten(0, 1).unflatten(-1, (heads, rows.shape[-1] // heads))


def _total(parts: Tensor, dim: int) -> Tensor:
    """The sum in FP32, in an order that the number of threads does not change."""
    first, *others = parts.unbind(dim)
    return sum(others, first.float())


class _Call:
    """The arguments that both ops begin with, and the `rest`. `kt::scan::Tensors` says what a slice is."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.inputs = inputs = _Tensors(*arguments[:_COUNT])
        self.key_heads, self.rule, self.activation, self.epsilon, self.threads, *self.rest = arguments[_COUNT:]
        self.batch, self.length, self.value_heads = inputs.beta.shape
        channels = inputs.taps.shape[1]
        self.values = inputs.mixed.shape[-1] - channels if inputs.gate is None else inputs.gate.shape[-1]
        self.key_width = (channels - self.values) // (2 * self.key_heads)
        self.value_width = self.values // self.value_heads
        self.slices = self.key_heads
        if self.rule == "mamba":
            group = self.value_heads // self.key_heads
            sizes = (size for size in range(1, group + 1) if size * self.value_width <= _SLICE_WIDTH)
            self.slices = self.value_heads // max((size for size in sizes if group % size == 0), default=1)

    def _split_channels(self, channels: Tensor, key_heads: int) -> Sequence[Tensor]:
        """The queries, keys and values of a tensor whose last dimension is in the convolution's order."""
        keys = key_heads * self.key_width
        if self.rule == "mamba":
            return channels.split([self.values, keys, keys], -1)[::-1]
        return channels.split([keys, keys, self.values], -1)

    def split(self, mixed: Tensor, gate: Tensor | None) -> Sequence[Tensor]:
        """Views of the queries, keys, values and gates, each [tokens, heads, width]."""
        if gate is None:
            key, values = self.key_width, self.values // self.key_heads
            return _by_head(mixed, self.key_heads).split([key, key, values, values], -1)
        heads = self.key_heads, self.key_heads, self.slices, self.slices
        return list(map(_by_head, (*self._split_channels(mixed, self.key_heads), gate), heads))

    def sum_slices(self, sliced: Tensor) -> Tensor:
        """From [..., slices, key width] to [..., key heads, key width]."""
        return _total(sliced.unflatten(-2, (self.key_heads, -1)), -2)

    def join_channels(self, sliced: Tensor, joined: Tensor) -> None:
        """The same for the convolution's channels."""
        *keys, values = self._split_channels(sliced, self.slices)
        sums = (self.sum_slices(part.unflatten(-1, (self.slices, self.key_width))).flatten(-2) for part in keys)
        for place, part in zip(self._split_channels(joined, self.key_heads), (*sums, values), strict=True):
            place.copy_(part)

    def shared(self, heads: Sequence[Tensor], others: Sequence[Any]) -> list[object]:
        """The inputs or their gradients, as `kt::scan::Tensors`. `others` are those from `log_decay` on."""
        log_decay, *dense, state = others
        decays = (*share_rows(log_decay.flatten(0, 1)), None) if log_decay.dim() == 4 else (None, _dense(log_decay))
        return [*share_rows(*heads), *decays, *map(_dense, dense), _states(state)]

    def for_core(self, saved: Tensor | None) -> tuple[_core.Runtime, list[object], str, str, float, object]:
        mixed, gate, log_decay, beta, taps, bias, *weights, history, state = self.inputs
        once = (None if one is None else one[None] for one in (taps, None if bias is None else bias[None], *weights))
        tensors = self.shared(self.split(mixed, gate), (log_decay, beta, *once, history, state))
        return runtime_of(self.threads), tensors, self.rule, self.activation, self.epsilon, _states(saved)

    def parts_shape(self, name: str, shape: torch.Size) -> tuple[int, ...]:
        """In which the kernel leaves a gradient. That of a weight has a part for each sequence."""
        if name in _IN_CHANNELS:
            return self.batch, 1 if name == "bias" else shape[-2], self.values + 2 * self.slices * self.key_width
        return self.batch * (self.slices if name == "norm_weight" else 1), *shape


@op("scan", f"({_CALL}, bool returns_state, bool trains) -> (Tensor, Tensor, Tensor)")
def _forward(new: Allocate, *arguments: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The output, the final state and the states saved for backward. Those that are not asked for are empty."""
    call = _Call(arguments)
    returns_state, trains = call.rest
    widths = (call.value_width, call.key_width) if call.rule == "mamba" else (call.key_width, call.value_width)
    state = call.value_heads, *widths
    output = new((call.batch, call.length, call.values), call.inputs.mixed.dtype)
    final_state = new((call.batch if returns_state else 0, *state), torch.float32)
    saved = new(((call.length - 1) // _core.SCAN_SAVED_EVERY * call.batch if trains else 0, *state), torch.float32)
    yield output, final_state, saved
    results = share(_by_head(output, call.slices)), _states(final_state if returns_state else None)
    _core.scan(*call.for_core(saved if trains else None), *results)


@op(
    "scan_backward",
    f"({_CALL}, Tensor saved, Tensor grad_output, Tensor? grad_final_state, bool[] wanted) -> Tensor[]",
)
def _backward(new: Allocate, *arguments: Any) -> Iterator[list[Tensor]]:
    """The gradients that are wanted. Its large scratch tensors follow, so that a count of its memory sees them."""
    call = _Call(arguments)
    saved, grad_output, grad_final_state, wanted = call.rest
    grads: list[Any] = [
        new(tensor.shape, tensor.dtype) if tensor is not None and (want or index < _BY_TOKEN) else None
        for index, (tensor, want) in enumerate(zip(call.inputs, wanted, strict=True))
    ]
    shape = call.batch * call.length, call.slices, call.key_width
    sliced = [new(shape, grads[0].dtype) for _ in range(2 if call.slices > call.key_heads else 0)]
    yield [*(grad for grad, want in zip(grads, wanted, strict=True) if want and grad is not None), *sliced]

    weights = dict(zip(_Tensors._fields[_BY_TOKEN:-1], grads[_BY_TOKEN:-1], strict=True))
    parts = {
        name: new(call.parts_shape(name, one.shape), one.dtype) for name, one in weights.items() if one is not None
    }
    heads = call.split(*grads[:2])
    results = call.shared([*sliced, *heads[len(sliced) :]], [*grads[2:_BY_TOKEN], *map(parts.get, weights), grads[-1]])
    (given,) = share_rows(_by_head(grad_output, call.slices))
    _core.scan_backward(*call.for_core(saved), given, _states(grad_final_state), results)

    for grad, part in zip(heads, sliced, strict=False):
        grad.copy_(call.sum_slices(part))
    for name, part in parts.items():
        total = part if name == "history" else _total(part, 0)
        if name in _IN_CHANNELS:
            call.join_channels(total, weights[name].view(*total.shape[:-1], call.inputs.taps.shape[1]))
        else:
            weights[name].copy_(total)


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
    grads = torch.ops.kt_moe.scan_backward(*inputs, *ctx.options, saved, grad_output, grad_final_state, wanted[:_COUNT])
    return tuple(in_places(grads, wanted))


torch.library.register_autograd("kt_moe::scan", _differentiate, setup_context=_keep)


def scan(
    mixed: Tensor,
    gate: Tensor | None,
    log_decay: Tensor,
    beta: Tensor,
    *,
    taps: Tensor,
    bias: Tensor | None = None,
    decay_weights: Tensor | None = None,
    skip: Tensor | None = None,
    norm_weight: Tensor | None = None,
    history: Tensor | None = None,
    state: Tensor | None = None,
    threads: Threads,
    key_heads: int,
    rule: str = "delta",
    activation: str = "silu",
    epsilon: float = 1e-6,
    returns_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output, [batch, length, value heads x value width] in the dtype of `mixed`, and the final state in FP32.

    mixed          [batch, length, channels]: all queries, keys, then values, before the convolution
    gate           as the output. Without it, `mixed` has each key head's query, key, values and gates together
    log_decay      [batch, length, value heads], and for KDA a fourth dimension of the key width
    beta           [batch, length, value heads]
    taps           [taps, channels], always with all queries, keys, then values. The last tap is a token's own
    bias           [channels], of the convolution
    decay_weights  [2, heads x key width], for KDA: the logarithms are then `[0] * softplus(log_decay + [1])`
    skip           [value heads], for Mamba-2
    norm_weight    [value width]. Without it the output is gated, but not normalised
    history        [batch, taps - 1, channels], in the order of `taps`: the convolution's earlier inputs
    state          [batch, value heads, key width, value width]

    With `rule="mamba"`, the query, key, value, beta and skip are Mamba-2's C, B, x, dt and D. The channels are then in
    its order, which is x, B, C, and the state's last two dimensions change places.
    """
    log_decay = as_core_float("log_decay", log_decay) if log_decay.dim() == 4 else log_decay.float()
    others = beta, taps, bias, decay_weights, skip, norm_weight, history, state
    floats = [None if one is None else one.float() for one in others]
    tensors = as_core_float("mixed", mixed), None if gate is None else as_core_float("gate", gate), log_decay, *floats
    trains = torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors)
    output, final_state, _ = torch.ops.kt_moe.scan(
        *tensors, key_heads, rule, activation, epsilon, threads.key, returns_state, trains
    )
    return restored(output, output.shape, mixed.dtype), final_state if returns_state else None
