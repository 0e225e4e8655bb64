"""One layer for inputs on any device: resident experts run there while the pools run the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kt_kernel.hybrid._halves import Halves
from kt_kernel.hybrid._pools import Pools
from kt_kernel.hybrid._resident import ResidentPass, Residents
from kt_kernel.hybrid._transfer import host_buffer, to_device, to_host
from kt_kernel.ops import _step
from kt_kernel.ops._adapters import Adapters
from kt_kernel.ops._moe import moe, refuse_second_derivative
from kt_kernel.ops._step import Call, Rule
from kt_kernel.ops._tensors import empty_like, restored, snapshot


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
        """Also drops the device's copies, which is needed when the packed weights change."""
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
    ) -> Tensor:
        """`moe`, with each input on any device. The adapters are on the host, and the result is where `x` is."""
        inputs, packed = (x, expert_ids, routing_weights), self.pools.packed
        if self.residents is None and type(self.pools) is Pools and all(getattr(t, "is_cpu", True) for t in inputs):
            return moe(packed, *inputs, adapters, rule=rule, dropout=dropout)
        # What follows branches on the routing and starts a thread, so a compiled model leaves its graph for it.
        run = torch.compiler.disable(self._differentiable) if torch.compiler.is_compiling() else self._differentiable
        output = run(_step.normalise(packed.hidden_size, *inputs), adapters or Adapters(), rule, dropout)
        return restored(output, x.shape, x.dtype)

    def _differentiable(self, inputs: Sequence[Tensor], adapters: Adapters, rule: Rule, dropout: float) -> Tensor:
        tensors, scales, layout = adapters.flatten()
        trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (*inputs, *tensors))
        return _Function.apply(self, (scales, layout, dropout), rule, trains, *inputs, *tensors)

    def start_forward(
        self, call: Call, saves: bool, copies: bool = False, detached: bool = False
    ) -> Halves[tuple[Tensor, State]]:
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

        return Halves(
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
    ) -> Halves[tuple[Tensor, Tensor]]:
        """The gradients of x and the routing weights, each on its own device. Overwrites `adapter_grads`."""
        call, residents, device = state.call, state.residents, state.device
        if residents:
            residents.weights(device)
        grad_on_host = _fetch(grad_output, detached, torch.bfloat16)
        grad_x = host_buffer(call.x.shape, state.dtype, device)

        def resident() -> tuple[Tensor, Tensor, list[Tensor | None]]:
            wanted = [grad is not None for grad in adapter_grads]
            return _resident_pass(state).backward(to_device(call.x, device), grad_output.to(device), rule, wanted)

        def join(grad_routing: Tensor, parts: Any) -> tuple[Tensor, Tensor]:
            if residents is None:
                return to_device(grad_x, device), to_device(grad_routing, state.routing_device)
            x_part, routing_part, adapter_parts = parts
            for total, part in zip(adapter_grads, adapter_parts, strict=True):
                if total is not None and part is not None:
                    total[residents.index] += to_host(part)
            routing_part = routing_part.to(state.routing_device)
            return _sum(grad_x, x_part, device), _sum(grad_routing, routing_part, state.routing_device)

        return Halves(
            "backward",
            lambda: self.pools.backward(call, state.saved, grad_on_host, rule, adapter_grads, grad_x),
            resident if residents else None,
            join,
            device,
            detached,
        )


def _resident_pass(state: State) -> ResidentPass:
    assert state.residents is not None and state.positions is not None
    return ResidentPass(state.residents, state.call, state.positions, state.device)


class _Function(torch.autograd.Function):
    """One node for the whole layer. Autograd has a thread for each device, and would order several as it pleased."""

    @staticmethod
    def forward(ctx: Any, layer: HybridLayer, options: Any, rule: Rule, trains: bool, *tensors: Any) -> Tensor:
        scales, layout, dropout = options
        x, expert_ids, routing_weights, *adapters = tensors
        call = Call(x, expert_ids, routing_weights, adapters, scales, layout, dropout, _step.draw_seed(dropout))
        output, state = layer.start_forward(call, trains).result()
        if trains:
            ctx.save_for_backward(*state.call[:3], *adapters, call.seed, state.positions, *state.saved)
            ctx.layer, ctx.options, ctx.rule, ctx.placement = layer, options, rule, state[3:]
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        x, expert_ids, routing_weights, *rest = ctx.saved_tensors
        adapters, (seed, positions, *saved) = rest[:6], rest[6:]
        scales, layout, dropout = ctx.options
        call = Call(x, expert_ids, routing_weights, adapters, scales, layout, dropout, seed)
        state = State(call, positions, saved, *ctx.placement)
        if state.residents is not ctx.layer.residents:
            raise RuntimeError("the resident experts changed between a forward and its backward")
        if torch.is_grad_enabled():
            refuse_second_derivative()
        grads = [empty_like(t) if want else None for t, want in zip(adapters, ctx.needs_input_grad[-6:], strict=True)]
        grad_x, grad_routing = ctx.layer.start_backward(state, grad_output, ctx.rule, grads).result()
        return None, None, None, None, grad_x, None, grad_routing, *grads
