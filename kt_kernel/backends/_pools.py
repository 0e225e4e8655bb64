"""The experts that run on the CPU, in this process's pools."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kt_kernel.ops import _step
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._tensors import empty


class Pools:
    """Every expert is in this process's pools. All tensors are on the host, and results go into those given."""

    def __init__(self, packed: PackedExperts) -> None:
        self.packed = packed
        self.num_experts = packed.num_experts
        self.own = range(packed.num_experts)  # the ids of the packed experts

    def forward(self, call: _step.Call, output: Tensor, saves: bool) -> Sequence[Tensor]:
        """Returns what backward needs."""
        saved = _step.empty_saved(call, self.packed.preactivation_width) if saves else None
        _step.forward(self.packed.core, call, saved, output)
        return saved or ()

    def backward(
        self,
        call: _step.Call,
        saved: Sequence[Tensor],
        grad_output: Tensor,
        rule: str,
        adapter_grads: Sequence[Tensor | None],
        grad_x: Tensor,
    ) -> Tensor:
        """Returns the gradient of the routing weights."""
        grad_routing = empty(call.routing_weights.shape, torch.float32)
        _step.backward(self.packed.core, call, saved, grad_output, rule, (grad_x, grad_routing, *adapter_grads))
        return grad_routing
