"""Shares a layer's step out: resident experts run on the input's device while the pools or other ranks run the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_kernel.backends._overlap import Overlap
from kt_kernel.backends._pools import Pools
from kt_kernel.backends._resident import ResidentPass, Residents
from kt_kernel.backends._transfer import host_buffer, to_device, to_host
from kt_kernel.ops._adapters import Adapters
from kt_kernel.ops._kept import Result
from kt_kernel.ops._moe import moe, refuse_second_derivative
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._step import Call, Rule, empty_gradients
from kt_kernel.ops._tensors import empty, snapshot
from kt_kernel.ops._trained import Trained

NO_TRAINED_RESIDENTS = "the experts' own weights cannot be trained with gpu_experts: the resident copies would go stale"


class State(NamedTuple):
    """What a forward leaves for its backward. Every tensor is on the host."""

    call: Call  # the residents' slots have the id -1
    positions: Tensor | None  # see `Residents.positions`
    saved: Sequence[Tensor]
    residents: Residents | None
    device: torch.device
    dtype: torch.dtype
    routing_device: torch.device


def _fetch(tensor: Tensor, private: bool, dtype: torch.dtype | None = None) -> Tensor:
    return snapshot(tensor) if private and tensor.is_cpu else to_host(tensor, dtype)


def _sum(from_host: Tensor, from_residents: Tensor | None, device: torch.device) -> Tensor:
    result = to_device(from_host, device)
    return result if from_residents is None else (from_residents + result).to(result.dtype)


class HybridLayer:
    def __init__(self, pools: Pools, resident_ids: Sequence[int] = ()) -> None:
        self.pools = pools
        self.keep_resident(resident_ids)

    @property
    def resident_ids(self) -> tuple[int, ...]:
        return self.residents.ids if self.residents else ()

    def keep_resident(self, ids: Sequence[int]) -> None:
        self.residents = Residents(self.pools.packed, ids, self.pools.own.start) if ids else None
        self.routed = np.zeros(self.pools.num_experts, np.int64)  # slots of each expert, while there are residents

    def hottest(self) -> list[int]:
        """As many as are resident, the busiest first. Neighbours then need little padding."""
        return sorted(self.pools.own, key=lambda expert: -self.routed[expert])[: len(self.resident_ids)]

    def __call__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        routing_weights: Tensor,
        adapters: Adapters | None,
        rule: Rule,
        dropout: float,
        trained: Trained | None = None,
    ) -> Tensor:
        """`moe`, with each input on any device. The adapters are on the host, and the result is where `x` is."""
        inputs, packed = (x, expert_ids, routing_weights), self.pools.packed
        if trained and self.residents:
            raise ValueError(NO_TRAINED_RESIDENTS)
        on_host = self.residents is None and all(getattr(t, "is_cpu", True) for t in inputs)
        if on_host and type(self.pools) is Pools and trained is None:
            return moe(packed, *inputs, adapters, rule=rule, dropout=dropout)
        # What follows branches on the routing and starts a thread, so a compiled model leaves its graph for it.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(*inputs, adapters, rule=rule, dropout=dropout, trained=trained)

    def _run(self, *arguments: Any, trained: Trained | None, **options: Any) -> Tensor:
        call = trained.for_call() if trained else None
        return moe(self.pools.packed, *arguments, runner=self._forward, trained=call, **options)

    def _forward(self, _: PackedExperts, call: Call, trains: bool) -> Result:
        """A `Runner` that keeps the host's copies of the inputs, so nothing stays on the device for backward."""
        output, state = self.start_forward(call, trains).result()
        placement: tuple[Any, ...] = state[3:]

        def backward(call: Call, kept: Sequence[Any], grad: Tensor, rule: Rule, wanted: list[bool]) -> list[Any]:
            state = State(call, kept[3], kept[4:], *placement)
            if state.residents is not self.residents:
                raise RuntimeError("the resident experts changed between a forward and its backward")
            if torch.is_grad_enabled():
                refuse_second_derivative()
            grads = empty_gradients(call, wanted)
            return [*self.start_backward(state, grad, rule, grads).result(), *grads]

        return output, (*state.call[:3], state.positions, *state.saved), backward

    def start_forward(
        self, call: Call, saves: bool, copies: bool = False, detached: bool = False
    ) -> Overlap[tuple[Tensor, State]]:
        """With `copies` the caller may reuse its inputs at once. With `detached` the pools start without `result`."""
        x, residents, positions = call.x, self.residents, None
        ids = _fetch(call.expert_ids, copies)
        if residents:
            residents.weights(x.device)  # a first use needs the pools, so it comes before they are busy
            positions, known = residents.positions(ids), ids.numpy()
            self.routed += np.bincount(known[(known >= 0) & (known < len(self.routed))], minlength=len(self.routed))
            ids = torch.from_numpy(np.where(positions.numpy() < 0, known, -1))
        on_host = call._replace(
            x=_fetch(x, copies, torch.bfloat16), expert_ids=ids, routing_weights=_fetch(call.routing_weights, copies)
        )
        output = host_buffer(x.shape, x.dtype, x.device)
        state = State(on_host, positions, (), residents, x.device, x.dtype, call.routing_weights.device)

        def resident() -> Tensor:
            return _resident_pass(state).forward(x)

        return Overlap(
            "forward",
            lambda: self.pools.forward(on_host, output, saves),
            resident if residents else None,
            lambda saved, part: (_sum(output, part, state.device), state._replace(saved=saved)),
            x.device,
            detached,
        )

    def start_backward(
        self,
        state: State,
        grad_output: Tensor,
        rule: str,
        adapter_grads: Sequence[Tensor | None],
        detached: bool = False,
    ) -> Overlap[tuple[Tensor, Tensor]]:
        """The gradients of x and the routing weights, each on its own device. Overwrites `adapter_grads`."""
        call, residents, device = state.call, state.residents, state.device
        if residents:
            residents.weights(device)
        grad_on_host = _fetch(grad_output, detached, torch.bfloat16)
        grad_x = host_buffer(call.x.shape, state.dtype, device)
        grad_routing = empty(call.routing_weights.shape, torch.float32)

        def resident() -> tuple[Tensor, Tensor, list[Tensor | None]]:
            wanted = [grad is not None for grad in adapter_grads]
            return _resident_pass(state).backward(to_device(call.x, device), grad_output.to(device), rule, wanted)

        def join(_: None, parts: Any) -> tuple[Tensor, Tensor]:
            if residents is None:
                return to_device(grad_x, device), to_device(grad_routing, state.routing_device)
            x_part, routing_part, adapter_parts = parts
            for total, part in zip(adapter_grads, adapter_parts, strict=True):
                if total is not None and part is not None:
                    total[residents.index] += to_host(part)
            routing_part = routing_part.to(state.routing_device)
            return _sum(grad_x, x_part, device), _sum(grad_routing, routing_part, state.routing_device)

        return Overlap(
            "backward",
            lambda: self.pools.backward(call, state.saved, grad_on_host, rule, (grad_x, grad_routing, *adapter_grads)),
            resident if residents else None,
            join,
            device,
            detached,
        )


def _resident_pass(state: State) -> ResidentPass:
    assert state.residents is not None and state.positions is not None
    return ResidentPass(state.residents, state.call, state.positions, state.device)
