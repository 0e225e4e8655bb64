"""The experts that run in PyTorch, on the device of the layer's input.

They round to BF16 where the core does. Backward recomputes their forward, so nothing stays on the device between the
two, and no step waits for the device: the routing is planned on the host.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_kernel.backends._dropout import dropped, row_keys
from kt_kernel.backends._transfer import to_device
from kt_kernel.ops._adapters import SEPARATE, by_projection
from kt_kernel.ops._packed import PackedExperts, Projection
from kt_kernel.ops._step import Call

_PROJECTIONS: tuple[Projection, ...] = ("gate", "up", "down")
_GROUP_ELEMENTS = 2**24  # bounds the temporaries of a group of several experts

# For each projection, BF16 [experts, out, in] and, if the layer has biases, FP32 [experts, 1, out].
Weights = dict[Projection, tuple[Tensor, Tensor | None]]


class Residents:
    """A fixed choice of experts. The pools keep their copies, so another choice can be made at any time."""

    def __init__(self, packed: PackedExperts, ids: Sequence[int], first_packed: int = 0) -> None:
        self.packed, self.ids, self._first_packed = packed, tuple(ids), first_packed
        self.index = torch.from_numpy(np.array(ids, np.int64))
        self._copy: tuple[tuple[torch.device, int], Weights] | None = None

    def positions(self, expert_ids: Tensor) -> Tensor:
        """Each id's place among the residents, or -1."""
        table = np.full(max(self.ids) + 2, -1)
        table[list(self.ids)] = range(len(self.ids))
        return torch.from_numpy(table[expert_ids.numpy().clip(-1, len(table) - 1)])

    def weights(self, device: torch.device) -> Weights:
        """Copied at first use. They follow the input from device to device, and the packed weights as they change."""
        copy, source = self._copy, (device, int(self.packed.handle))
        if copy is None or copy[0] != source:
            copy = self._copy = None
            with torch.inference_mode(False):
                copy = self._copy = source, {name: self._upload(name, device) for name in self.packed.projections}
        return copy[1]

    def _upload(self, projection: Projection, device: torch.device) -> tuple[Tensor, Tensor | None]:
        packed, slots = self.packed, [expert - self._first_packed for expert in self.ids]
        matrices = torch.empty((len(slots), *packed.shape_of(projection)), dtype=torch.bfloat16, device=device)
        for matrix, slot in zip(matrices, slots, strict=True):
            matrix.copy_(packed.unpack(slot, projection))
        if not packed.has_bias:
            return matrices, None
        return matrices, torch.stack([packed.unpack_bias(slot, projection) for slot in slots]).unsqueeze(1).to(device)


class _Group(NamedTuple):
    """Neighbouring residents that share batched products. Each is padded to the rows of the busiest."""

    experts: slice
    counts: list[int]
    rows: slice  # of the pass's padded rows

    def view(self, values: Tensor) -> Tensor:
        return values[..., self.rows].unflatten(-1, (len(self.counts), -1))


def _groups(counts: list[int], most_rows: int) -> Iterator[_Group]:
    first = row = 0
    while first < len(counts):
        end = first + 1
        while end < len(counts) and (end + 1 - first) * max(counts[first : end + 1]) <= most_rows:
            end += 1
        if size := (end - first) * max(counts[first:end]):
            yield _Group(slice(first, end), counts[first:end], slice(row, row + size))
        first, row = end, row + size


def _product(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(rows.bfloat16(), matrices.mT).float()


class ResidentPass:
    """The residents' part of one forward or backward. `call` and `positions` are on the host."""

    def __init__(self, residents: Residents, call: Call, positions: Tensor, device: torch.device) -> None:
        packed = residents.packed
        self._call, self._activation, self._weights = call, packed.activation, residents.weights(device)
        places = positions.numpy().reshape(-1)
        chosen = np.flatnonzero(places >= 0)
        counts = np.bincount(places[chosen], minlength=len(residents.ids))
        slots_of = np.split(chosen[np.argsort(places[chosen], kind="stable")], counts.cumsum())
        most_rows = _GROUP_ELEMENTS // max(packed.hidden_size, packed.intermediate_size)
        self._groups = list(_groups(counts.tolist(), most_rows))

        # Padding is the slot after the last: a token of zeros with a weight of zero.
        slots = np.full(self._groups[-1].rows.stop if self._groups else 0, len(places))
        for group in self._groups:
            for row, own in zip(slots[group.rows].reshape(len(group.counts), -1), slots_of[group.experts], strict=True):
                row[: len(own)] = own
        routing_weights = np.append(call.routing_weights.detach().numpy(), np.float32(0))
        self._slots = to_device(torch.from_numpy(slots), device)
        self._tokens = self._slots // positions.shape[1]
        self._routing_weights = to_device(torch.from_numpy(routing_weights[slots]), device)
        self._keys = None if call.seed is None else to_device(row_keys(int(call.seed), slots), device)
        self._factors = [
            None if factor is None else to_device(factor.detach()[residents.index].bfloat16(), device)
            for factor in call.adapters
        ]

    def _compute(
        self, group: _Group, rows: Tensor, routing_weights: Tensor, factors: list[Tensor | None], rule: str
    ) -> Tensor:
        """The weighted outputs. `rows` and the result are FP32 [experts, rows, H]."""
        call, factors = self._call, by_projection(factors, self._call.layout)
        scales = [call.scales[0], call.scales[1 if call.layout == SEPARATE else 0], call.scales[2]]
        narrow = None  # an up adapter without an A takes the gate's product

        def project(projection: Projection, inputs: Tensor) -> Tensor:
            nonlocal narrow
            number = _PROJECTIONS.index(projection)
            (matrices, biases), (a, b) = self._weights[projection], factors[2 * number : 2 * number + 2]
            outputs = _product(inputs, matrices[group.experts])
            if biases is not None:
                outputs = outputs + biases[group.experts]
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

        gate = project("gate", rows) if self._activation.has_gate else None
        up = project("up", rows)
        return project("down", self._activation(up if gate is None else gate, up)) * routing_weights.unsqueeze(-1)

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
        for group in self._groups:
            self._add_to_tokens(output, group, self._compute(group, *self._inputs(group, x), "exact"))
        return output

    def backward(
        self, x: Tensor, grad_output: Tensor, rule: str, wanted: Sequence[bool]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """The gradients of x, of the routing weights and of the residents' rows of each wanted adapter."""
        grad_x = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        grad_routing = grad_x.new_zeros(self._call.routing_weights.numel() + 1)
        grad_factors = [
            torch.zeros_like(factor) if factor is not None and want and rule != "skip" else None
            for factor, want in zip(self._factors, wanted, strict=True)
        ]
        x, grad_output = _padded(x), _padded(grad_output)
        for group in self._groups:
            rows, routing_weights, factors = self._inputs(group, x)
            trained = [(f, g) for f, g in zip(factors, grad_factors, strict=True) if f is not None and g is not None]
            leaves = [leaf.requires_grad_() for leaf in (rows, routing_weights, *(factor for factor, _ in trained))]
            with torch.enable_grad():
                outputs = self._compute(group, rows, routing_weights, factors, rule)
            grads = torch.autograd.grad(outputs, leaves, grad_output[group.view(self._tokens)].float())
            self._add_to_tokens(grad_x, group, grads[0])
            grad_routing[group.view(self._slots)] = grads[1]
            for (_, total), grad in zip(trained, grads[2:], strict=True):
                total[group.experts] = grad
        return grad_x, grad_routing[:-1].view(self._call.routing_weights.shape), grad_factors


def _padded(rows: Tensor) -> Tensor:
    return pad(rows.detach().bfloat16(), (0, 0, 0, 1))
