"""Expert parallel: each rank packs a range of the experts, and tokens travel to the ranks that hold theirs.

A token goes once to each rank that it needs, with all its slots, and one weighted sum comes back. Every rank holds all
the adapters. Backward fills the gradients of its own experts, from every rank's tokens, and leaves zeros elsewhere; so
the mean over ranks, which data parallel takes anyway, is the gradient of the mean loss. Trained experts are on
their own rank alone, so their gradients become that mean here.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kt_kernel.backends._pools import Pools
from kt_kernel.base._ranks import host_group, rank_and_world_size
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._step import Call
from kt_kernel.ops._tensors import empty

_layer_numbers = itertools.count()


def _first_expert(num_experts: int, rank: int, world_size: int) -> int:
    return -(-rank * num_experts // world_size)


def own_experts(num_experts: int, rank: int | None = None) -> range:
    """A rank's share, by default this one's."""
    this_rank, world_size = rank_and_world_size()
    rank = this_rank if rank is None else rank
    if world_size > num_experts:
        raise ValueError(f"expert_parallel needs an expert for each of the {world_size} ranks, not {num_experts}")
    return range(_first_expert(num_experts, rank, world_size), _first_expert(num_experts, rank + 1, world_size))


class _Route(NamedTuple):
    tokens: Tensor  # the token of each row sent, rank by rank
    sent: Tensor  # rows for each rank
    received: Tensor

    def there(self, values: Tensor) -> Tensor:
        """From a row for each of this rank's tokens to one for each row received."""
        return _all_to_all(values.detach().index_select(0, self.tokens), self.sent, self.received)

    def back(self, rows: Tensor, sums: Tensor) -> None:
        """The reverse. Rows are added in FP32 and in rank order."""
        rows, sent = _all_to_all(rows, self.received, self.sent), self.sent.tolist()
        total = empty(sums.shape, torch.float32).zero_()
        for tokens, part in zip(self.tokens.split(sent), rows.split(sent), strict=True):
            total.index_add_(0, tokens, part.float())
        sums.copy_(total)


def _all_to_all(rows: Tensor, sent: Tensor, received: Tensor) -> Tensor:
    shape = int(received.sum()), rows.shape[1]
    result = empty(shape, rows.dtype) if rows.is_floating_point() else rows.new_empty(shape)
    dist.all_to_all_single(result, rows, received.tolist(), sent.tolist(), group=host_group())
    return result


class ExchangingPools(Pools):
    """All ranks must make the same calls in the same order, also one that has no tokens or receives none."""

    def __init__(self, packed: PackedExperts, num_experts: int) -> None:
        super().__init__(packed)
        self.num_experts, self.own = num_experts, own_experts(num_experts)
        self._place, self._number = rank_and_world_size(), next(_layer_numbers)

    def _swap_counts(self, sent: Tensor, step: str) -> Tensor:
        """With a label, since ranks at different layers would exchange rows of the right size and be wrong."""
        group = host_group()
        if (place := rank_and_world_size()) != self._place:
            raise RuntimeError(f"the experts were loaded for (rank, world size) {self._place}, and this is {place}")
        label = 2 * self._number + (step == "backward")
        mine = torch.stack([sent, torch.full_like(sent, label)], dim=1)
        theirs = torch.empty_like(mine)
        dist.all_to_all_single(theirs, mine, group=group)
        for rank, other in enumerate(theirs[:, 1].tolist()):
            if other != label:
                raise RuntimeError(
                    f"rank {rank} is not at this {step} of expert layer {self._number}: with expert_parallel, "
                    "every rank must load the same models and make the same calls in the same order"
                )
        return theirs[:, 0].contiguous()

    def _route(self, ids: Tensor) -> _Route:
        if len(bad := ((ids < -1) | (ids > self.num_experts)).nonzero()):
            token, slot = bad[0].tolist()
            raise ValueError(f"token {token} has the expert id {int(ids[token, slot])}, of {self.num_experts} experts")
        world_size = self._place[1]
        owners = ids * world_size // self.num_experts  # below 0 or world_size for "not here"
        needs = (owners == torch.arange(world_size, device="cpu").view(-1, 1, 1)).any(2)
        sent = needs.sum(1)
        return _Route(needs.nonzero()[:, 1].contiguous(), sent, self._swap_counts(sent, "forward"))

    def _own_rows(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [None if stack is None else stack[self.own.start : self.own.stop] for stack in stacks]

    def _own_call(self, call: Call, x: Tensor, ids: Tensor, routing_weights: Tensor) -> Call:
        adapters = self._own_rows(call.adapters)
        return call._replace(x=x, expert_ids=ids, routing_weights=routing_weights, adapters=adapters)

    def forward(self, call: Call, output: Tensor, saves: bool) -> Sequence[Tensor]:
        route = self._route(call.expert_ids)
        x, ids, routing_weights = map(route.there, (call.x.bfloat16(), call.expert_ids, call.routing_weights))
        ids = (ids - self.own.start).clamp(-1, len(self.own))  # both ends mean "not here"
        rows = empty(x.shape, output.dtype)
        saved = super().forward(self._own_call(call, x, ids, routing_weights), rows, saves)
        route.back(rows, output)
        return *route, x, ids, routing_weights, *saved

    def backward(
        self, call: Call, saved: Sequence[Tensor], grad_output: Tensor, rule: str, grads: Sequence[Any]
    ) -> None:
        grad_x, grad_routing, *adapter_grads = grads
        route, own_call = _Route(*saved[:3]), self._own_call(call, *saved[3:6])
        self._swap_counts(route.sent, "backward")
        for grad in adapter_grads:
            if grad is not None:
                grad.zero_()
        rows, routing_rows = empty(own_call.x.shape, grad_x.dtype), empty(own_call.expert_ids.shape, torch.float32)
        own_grads = rows, routing_rows, *self._own_rows(adapter_grads)
        super().backward(own_call, saved[6:], route.there(grad_output.bfloat16()), rule, own_grads)
        for grad in call.trained.targets if call.trained else ():
            if grad is not None:
                grad.div_(self._place[1])
        route.back(rows, grad_x)
        route.back(routing_rows, grad_routing)
