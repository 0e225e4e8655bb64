"""Keeps the experts' results of a model's forward, for when gradient checkpointing repeats it in backward.

A repeat is recognised by its inputs' bits. So this knows nothing of how a model is checkpointed, and a repeat that
differs from its original is simply computed.
"""

import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from kt_kernel.base._private import after_this_backward
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._step import Call, Rule
from kt_kernel.ops._tensors import snapshot


class Runner(Protocol):
    """How one call is computed. Its `forward` gives the output, and the tensors that its `backward` gets as `kept`."""

    def forward(self, experts: PackedExperts, call: Call, trains: bool) -> tuple[Tensor, Sequence[Tensor | None]]: ...

    def backward(
        self, call: Call, kept: Sequence[Any], grad_output: Tensor, rule: Rule, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        """`call` has the first three of `kept` as its inputs. The result is as that of `kt_moe::backward`."""


@dataclass
class _Result:
    runner: Runner
    output: Tensor
    kept: list[Tensor | int | None]  # a number is a place in the `Call`: the repeat brings those tensors itself
    trains: bool


class _Tape:
    """The results of one forward of a model. Its graph is all that holds them."""

    def __init__(self) -> None:
        self.results: dict[tuple[Any, ...], _Result] = {}

    def play(self, _: Tensor) -> None:
        """A backward has reached the forward's output."""
        _playing.add(self)
        after_this_backward(self.results.clear)


class _Forward(threading.local):
    """The latest one of this thread. Ctrl-C leaves it without an end, so it must not bear on the next, or on others."""

    layers: Collection[int] = ()  # the ids of its `PackedExperts`
    tape: _Tape | None = None  # None for a forward without gradients


_running = _Forward()
_playing: weakref.WeakSet[_Tape] = weakref.WeakSet()


def begin_forward(layers: Collection[PackedExperts]) -> None:
    _running.layers, _running.tape = set(map(id, layers)), _Tape() if torch.is_grad_enabled() else None


def end_forward(output: Tensor | None) -> None:
    tape, _running.layers, _running.tape = _running.tape, (), None
    if tape is not None and output is not None and output.grad_fn is not None:
        output.register_hook(tape.play)


def _key(experts: PackedExperts, call: Call) -> tuple[Any, ...]:
    digest = xxhash.xxh3_128()
    for tensor in (call.x, call.expert_ids, call.routing_weights, call.seed):
        if tensor is not None:
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    shapes = (None if tensor is None else tensor.shape for tensor in (call.x, *call.adapters))
    return id(experts), digest.digest(), *shapes, *call.scales, call.layout, call.dropout


class _Wrapper:
    """See `Runner`. There is one for each call."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def backward(
        self, call: Call, kept: Sequence[Any], grad_output: Tensor, rule: Rule, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        return self._runner.backward(call, kept, grad_output, rule, wanted)


class _Recorder(_Wrapper):
    def __init__(self, runner: Runner, tape: _Tape) -> None:
        super().__init__(runner)
        self._tape = weakref.proxy(tape)
        # Reentrant checkpointing hides from a layer that it will be trained.
        self._may_train = not torch.is_grad_enabled()

    def forward(self, experts: PackedExperts, call: Call, trains: bool) -> tuple[Tensor, Sequence[Tensor | None]]:
        trains = trains or self._may_train
        output, kept = self._runner.forward(experts, call, trains)
        places = {id(tensor): place for place, tensor in enumerate(call[:3])}
        copy = snapshot(output) if output.is_cpu else output.clone()  # models add to the output in place
        result = _Result(self._runner, copy, [places.get(id(tensor), tensor) for tensor in kept], trains)
        self._tape.results[_key(experts, call)] = result
        return output, kept


class _Player(_Wrapper):
    def forward(self, experts: PackedExperts, call: Call, trains: bool) -> tuple[Tensor, Sequence[Tensor | None]]:
        key = _key(experts, call)
        result = next((tape.results.pop(key) for tape in list(_playing) if key in tape.results), None)
        if result is None or trains > result.trains:
            return self._runner.forward(experts, call, trains)
        self._runner = result.runner
        return result.output, [call[:3][item] if isinstance(item, int) else item for item in result.kept]


def keeping(runner: Runner, experts: PackedExperts) -> Runner:
    """`runner`, but that it records between `begin_forward` and `end_forward`, and replays in backward."""
    if torch.compiler.is_compiling():
        return runner
    if id(experts) in _running.layers:
        return runner if (tape := _running.tape) is None else _Recorder(runner, tape)
    return _Player(runner) if any(tape.results for tape in list(_playing)) else runner
