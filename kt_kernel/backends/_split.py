"""Which experts of a layer run on the device, and how `gpu_experts="auto"` chooses them."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from kt_kernel import _core
from kt_kernel.backends._device import group_size
from kt_kernel.backends._overlap import isolated
from kt_kernel.backends._trials import Trial
from kt_kernel.backends._upload import Upload
from kt_kernel.ops._packed import PackedExperts

_WORKSPACE = 8  # bytes for each weight of a group, while it is decoded and multiplied by


class Split(NamedTuple):
    resident: Sequence[int] = ()
    streamed: Sequence[int] = ()
    least_rows: int = 0  # A call with fewer rows in all runs the streamed experts on the CPU, which is then quicker.


class Rates(NamedTuple):
    """Seconds in a forward and a backward: for each row and for each expert, and to upload an expert for both."""

    cpu: Sequence[float]
    device: Sequence[float]
    upload: float


def free_memory(device: torch.device) -> int:
    return _core.available_memory() if device.type == "cpu" else torch.get_device_module(device).mem_get_info(device)[0]


def measure(packed: PackedExperts, rows: int, device: torch.device) -> Rates:
    """On one group of the layer's own experts, with one row each and with `rows`."""

    def seconds(step: Callable[[], object]) -> float:
        times = []
        for _ in range(3):  # The first also loads kernels and allocates.
            start = time.perf_counter()
            step()
            torch.get_device_module(device).synchronize(device)
            times.append(time.perf_counter() - start)
        return min(times) / experts

    def line(step: Callable[[Trial], object]) -> tuple[float, float]:
        few, many = (seconds(partial(step, Trial(packed, experts, count))) for count in (1, rows))
        return max(many - few, 0.1 * many) / rows, few

    def upload() -> None:
        with Upload(packed, range(experts), stays=True).on(device, 1):
            pass

    experts = group_size(packed)
    with isolated(device):
        return Rates(line(Trial.on_pools), line(lambda trial: trial.on_device(device)), 2 * seconds(upload))


class Planner:
    """Chooses for a model's `layers`, within half of the memory that is free at first. Activations have the rest."""

    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._budgets: dict[torch.device, int] = {}
        self._rates: dict[tuple[object, ...], Rates] = {}

    def split(self, packed: PackedExperts, busiest: Sequence[int], rows: np.ndarray, device: torch.device) -> Split:
        """The CPU, the device and the uploads work at once, so the best split has the least of their longest time.

        `rows` are those of each of `busiest` in a call. Only as many experts stay as it takes to hide the uploads.
        """
        budget = self._budgets.setdefault(device, free_memory(device) // 2)
        workspace = _WORKSPACE * group_size(packed) * 3 * packed.hidden_size * packed.intermediate_size
        if (room := (budget - workspace) // packed.expert_bytes) < 2:
            return Split()
        most_streamed = min(len(busiest), room // 2)  # There are two slots.
        most_resident = (room - 2 * most_streamed) // self._layers
        if (key := (device, packed.weight_format, packed.hidden_size, packed.intermediate_size)) not in self._rates:
            self._rates[key] = measure(packed, int(rows.mean().clip(16, 512)), device)
        rates = self._rates[key]

        # Each of these has an entry for every number of experts on the device.
        cpu, there = (np.cumsum([0, *(each * rows + fixed * rows.clip(max=1))]) for each, fixed in rates[:2])
        uploads = rates.upload * (np.arange(len(cpu)) - most_resident)
        times = np.max([cpu[-1] - cpu, there, uploads], 0)[: most_streamed + most_resident + 1]
        count = int(times.argmin())
        streamed = min(count, most_streamed, max(count - most_resident, int(times[count] / rates.upload)))
        least_rows = int(rows.sum() * streamed * rates.upload / cpu[-1]) if streamed else 0
        return Split(tuple(busiest[: count - streamed]), tuple(busiest[count - streamed : count]), least_rows)
