"""The arithmetic of a plan: what a run holds at its peak, how long a step takes, and the fastest choice that fits."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kt_kernel.train._activations import Activations
from kt_kernel.train._footprint import Footprint
from kt_kernel.weights._residence import SLOTS
from kt_kernel.weights._supply import READING_BYTES

_REPEATED = 2 / 3  # of the experts' products, as the down projection is not needed again
_PACKING = 0.4e-9  # core-seconds for each byte that is read


class Rates(NamedTuple):
    flops: float
    disk: float  # bytes a second
    threads: int


@dataclass(frozen=True)
class Plan:
    merged: int  # batches in a pass
    checkpointed: int  # the first so many layers
    repeated: int  # the first so many of those also compute their experts again
    resident: float  # bytes of frozen weights that stay in memory
    streamed: float  # and of those that are read in each pass
    peak: float


@dataclass(frozen=True)
class Demand:
    """All that a plan is made from, other than the machine."""

    footprint: Footprint
    activations: Activations  # of the longest batch
    process: float  # bytes that do not depend on the model: Python, the libraries and the kernels' scratch memory
    tokens: float  # in an average batch
    evaluated: float  # the size of the longest held-out batch, in longest batches
    levels: range  # those of `Activations.split` that may be chosen
    sharers: int = 1  # processes that map one copy of the frozen weights, if none is streamed

    def besides_frozen(self, merged: float, level: int) -> float:
        """Freed activations are kept for the next step, so the gradients do not take their place."""
        step = self.footprint.gradients + self.activations.total(level, merged)
        evaluation = self.evaluated * min(merged, 1) * self.activations.working + self.activations.logits
        return self.process + self.footprint.fixed + max(step, evaluation, self.footprint.saving)

    @property
    def streaming(self) -> float:
        return SLOTS * max(self.footprint.frozen, default=0) + READING_BYTES

    @property
    def all_frozen(self) -> float:
        """What a process holds if nothing is streamed. Each has its own dense layers."""
        return sum(self.footprint.frozen) / self.sharers + self.footprint.linear.total

    def least(self, merged: float = 1) -> float:
        """The smallest supply that has a plan."""
        frozen = min(self.all_frozen, self.streaming + self.footprint.linear.slots)
        return frozen + min(self.besides_frozen(merged, level) for level in self.levels)

    def within(self, supply: float, merged: int, level: int) -> Plan | None:
        """As many weights stay as there is room for, and the dense layers before any experts."""
        others, linear = self.besides_frozen(merged, level), self.footprint.linear
        layers = self.activations.split(level)
        frozen = sum(self.footprint.frozen) + linear.total
        if (peak := others + self.all_frozen) <= supply:
            return Plan(merged, *layers, frozen, 0, peak)
        if (room := supply - others - self.streaming) < linear.slots:
            return None
        if room < linear.total:
            return Plan(merged, *layers, room - linear.slots, frozen - room + linear.slots, supply)
        layer = max(self.footprint.frozen)
        resident = linear.total + (room - linear.total) // layer * layer
        return Plan(merged, *layers, resident, frozen - resident, supply - room + resident)

    def tokens_a_second(self, plan: Plan, rates: Rates) -> float:
        """The disk works while the cores do. Each streamed weight is read once in each direction."""
        footprint, tokens = self.footprint, self.tokens * plan.merged
        share = footprint.experts_share
        again = (1 - share) * plan.checkpointed + _REPEATED * share * plan.repeated
        passes = 2 + again / len(self.activations.kept) + footprint.trained_share
        computing = tokens * passes * footprint.flops / rates.flops + 2 * plan.streamed * _PACKING / rates.threads
        return tokens / max(computing, 2 * plan.streamed / rates.disk)

    def options(self, supply: float, merged: int) -> list[Plan]:
        """Those that fit, from the least recomputation to the most."""
        return list(filter(None, (self.within(supply, merged, level) for level in self.levels)))

    def most_merged(self, supply: float, wanted: int, accumulation: int) -> int:
        """Up to `wanted`, and 1 if not even that fits. The passes of a step are made as even as can be."""
        sizes = sorted({math.ceil(accumulation / passes) for passes in range(1, accumulation + 1)}, reverse=True)
        return next((size for size in sizes if size <= wanted and self.least(size) <= supply), 1)
