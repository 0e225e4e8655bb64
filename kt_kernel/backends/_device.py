"""The experts that run in PyTorch, on the device of the layer's input.

They round to BF16 where the core does. Backward recomputes their forward, so nothing stays on the device between the
two, and no step waits for the device: the routing is planned on the host. That is also why a group's product is a
padded `bmm`: on consumer GPUs, `grouped_mm` copies its offsets to the host and then loops over the experts.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_kernel.backends._decoding import decode
from kt_kernel.backends._dropout import dropped, row_keys
from kt_kernel.backends._transfer import to_device
from kt_kernel.backends._upload import Upload
from kt_kernel.ops._adapters import SEPARATE, by_projection
from kt_kernel.ops._packed import PROJECTIONS, PackedExperts, Projection
from kt_kernel.ops._step import Call

# These bound the temporaries of a group of several experts: its rows of activations, and its decoded weights.
_GROUP_ELEMENTS, _GROUP_WEIGHTS = 2**23, 2**26


def group_size(packed: PackedExperts) -> int:
    """The most experts that are decoded at once."""
    return max(1, min(packed.num_experts, _GROUP_WEIGHTS // (3 * packed.hidden_size * packed.intermediate_size)))


class _Group(NamedTuple):
    """Experts of one upload that share batched products. Each is padded to the rows of the first, the busiest."""

    experts: slice  # of the pass's
    counts: list[int]
    rows: slice  # of the pass's padded rows

    def view(self, values: Tensor) -> Tensor:
        return values[..., self.rows].unflatten(-1, (len(self.counts), -1))


def _groups(counts: list[int], first: int, row: int, packed: PackedExperts) -> Iterator[_Group]:
    """`counts` fall, from `first` on. Padding at most doubles an expert's rows, unless they are very few."""
    most_rows = _GROUP_ELEMENTS // max(packed.hidden_size, packed.intermediate_size)
    while first < len(counts):
        busiest = counts[first]
        near = counts[first : first + max(1, min(group_size(packed), most_rows // busiest))]
        near = [count for count in near if 2 * count + 32 >= busiest]
        yield _Group(slice(first, first := first + len(near)), near, slice(row, row := row + len(near) * busiest))


def _product(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(rows.bfloat16(), matrices.mT).float()


class DevicePass:
    """The device's part of one forward or backward.

    `call` and `ids` are on the host. `ids` count from the `first` packed expert, and are -1 for the others' slots.
    """

    def __init__(self, uploads: Sequence[Upload], call: Call, ids: Tensor, first: int, device: torch.device) -> None:
        packed = cast(PackedExperts, uploads[0].packed)
        self._packed, self._call, self._device = packed, call, device
        flat = ids.numpy().reshape(-1)
        counts = np.bincount(flat + 1, minlength=1 + packed.num_experts)
        slots_of, counts = np.split(np.argsort(flat, kind="stable"), counts.cumsum())[1:], counts[1:]
        experts: list[int] = []  # those that have rows, the busiest of each upload first
        places: list[int] = []  # theirs in their upload
        self._groups: dict[Upload, list[_Group]] = {}
        row = 0
        for upload in uploads:
            own = counts[list(upload.experts)]
            if busy := np.argsort(-own, kind="stable")[: np.count_nonzero(own)].tolist():
                experts, places = experts + [upload.experts[place] for place in busy], places + busy
                self._groups[upload] = list(_groups(counts[experts].tolist(), len(experts) - len(busy), row, packed))
                row = self._groups[upload][-1].rows.stop
        self.index = torch.from_numpy(np.array(experts, np.int64) + first)  # their rows in the adapters
        self._places = to_device(torch.from_numpy(np.array(places, np.int64)), device)

        # Padding is the slot after the last: a token of zeros with a weight of zero.
        slots = np.full(row, len(flat))
        for group in (group for groups in self._groups.values() for group in groups):
            by_expert = slots[group.rows].reshape(len(group.counts), -1)
            for padded, expert in zip(by_expert, experts[group.experts], strict=True):
                padded[: counts[expert]] = slots_of[expert]
        routing_weights = np.append(call.routing_weights.detach().numpy(), np.float32(0))
        self._slots = to_device(torch.from_numpy(slots), device)
        self._tokens = self._slots // ids.shape[1]
        self._routing_weights = to_device(torch.from_numpy(routing_weights[slots]), device)
        self._keys = None if call.seed is None else to_device(row_keys(int(call.seed), slots), device)
        self._factors = [
            None if factor is None else to_device(factor.detach()[self.index].bfloat16(), device)
            for factor in call.adapters
        ]

    def _each_group(self, direction: int) -> Iterator[tuple[_Group, Tensor]]:
        """With its experts' packed bytes."""
        for upload, groups in self._groups.items():
            with upload.on(self._device, direction) as data:
                yield from ((group, data.index_select(0, self._places[group.experts])) for group in groups)

    def _compute(
        self,
        group: _Group,
        data: Tensor,
        rows: Tensor,
        routing_weights: Tensor,
        factors: list[Tensor | None],
        rule: str,
    ) -> Tensor:
        """The weighted outputs. `rows` and the result are FP32 [experts, rows, H]."""
        call, factors = self._call, by_projection(factors, self._call.layout)
        scales = [call.scales[0], call.scales[1 if call.layout == SEPARATE else 0], call.scales[2]]
        narrow = None  # an up adapter without an A takes the gate's product

        def project(projection: Projection, inputs: Tensor) -> Tensor:
            nonlocal narrow
            number = PROJECTIONS.index(projection)
            (matrices, biases), (a, b) = decode(self._packed, data, projection), factors[2 * number : 2 * number + 2]
            outputs = _product(inputs, matrices)
            if biases is not None:
                outputs = outputs + biases
            if a is not None:
                if rule == "skip" or (rule == "contract" and projection == "down"):
                    inputs = inputs.detach()
                if self._keys is not None:
                    mask = dropped(group.view(self._keys[number]), inputs.shape[-1], call.dropout)
                    inputs = inputs.masked_fill(mask, 0)
                narrow = _product(inputs, a)
            if b is None or narrow is None:
                return outputs
            return outputs.add(_product(narrow, b), alpha=scales[number] / (1 - call.dropout))

        activation = self._packed.activation
        gate = project("gate", rows) if activation.has_gate else None
        up = project("up", rows)
        return project("down", activation(up if gate is None else gate, up)) * routing_weights.unsqueeze(-1)

    def _inputs(self, group: _Group, x: Tensor) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        factors = [None if factor is None else factor[group.experts] for factor in self._factors]
        return x[group.view(self._tokens)].float(), group.view(self._routing_weights), factors

    def _add_to_tokens(self, sums: Tensor, group: _Group, rows: Tensor) -> None:
        """Expert by expert: in one call, a GPU would add a token's rows in any order."""
        for tokens, values, count in zip(group.view(self._tokens), rows, group.counts, strict=True):
            if count:
                sums.index_add_(0, tokens[:count], values[:count])

    def forward(self, x: Tensor) -> Tensor:
        """FP32 [tokens, H]."""
        output = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        x = _padded(x)
        for group, data in self._each_group(1):
            self._add_to_tokens(output, group, self._compute(group, data, *self._inputs(group, x), "exact"))
        return output

    def backward(
        self, x: Tensor, grad_output: Tensor, rule: str, wanted: Sequence[bool]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The gradients of x, of the routing weights and of the rows `index` of each wanted adapter."""
        grad_x = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        grad_routing = grad_x.new_zeros(self._call.routing_weights.numel() + 1)
        grad_factors = [
            torch.zeros_like(factor) if factor is not None and want and rule != "skip" else None
            for factor, want in zip(self._factors, wanted, strict=True)
        ]
        x, grad_output = _padded(x), _padded(grad_output)
        for group, data in self._each_group(-1):
            rows, routing_weights, factors = self._inputs(group, x)
            trained = [(f, g) for f, g in zip(factors, grad_factors, strict=True) if f is not None and g is not None]
            leaves = [leaf.requires_grad_() for leaf in (rows, routing_weights, *(factor for factor, _ in trained))]
            with torch.enable_grad():
                outputs = self._compute(group, data, rows, routing_weights, factors, rule)
            grads = torch.autograd.grad(outputs, leaves, grad_output[group.view(self._tokens)].float())
            self._add_to_tokens(grad_x, group, grads[0])
            grad_routing[group.view(self._slots)] = grads[1]
            for (_, total), grad in zip(trained, grads[2:], strict=True):
                total[group.experts] = grad
        return grad_x, grad_routing[:-1].view(self._call.routing_weights.shape), grad_factors


def _padded(rows: Tensor) -> Tensor:
    return pad(rows.detach().bfloat16(), (0, 0, 0, 1))
