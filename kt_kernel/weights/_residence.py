"""One layer's weights as a member of the cache: in memory, on their way there, or only in the file.

Layers of one kind form a lane. Those that do not stay pass through the lane's slots, and are read ahead in the
direction in which the lane is being used: up in the forward pass, and down in the backward pass.
"""

import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._memory import with_room
from kt_kernel.weights._readers import readers
from kt_kernel.weights._supply import Supply, Task

SLOTS = 2  # One is in use while the other fills. A third would gain only a few percent.


class Member(Protocol):
    """What holds the weights, as `_core.WeightStore` does. A slot has a run of bytes for each of `sizes`."""

    def new_slot(self, sizes: Sequence[int], is_inherited: bool, /) -> Any: ...
    def occupy(self, slot: Any, /) -> None: ...
    def vacate(self) -> Any: ...


class Observer(Protocol):
    is_inherited: bool  # See `WeightStore::new_slot`.
    waited: float  # Seconds, for weights that do not stay.

    def begin_pass(self, lane: "Lane", tokens: int) -> None: ...


class Lane:
    """It does not keep its layers alive. Every method needs the readers' lock."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.at, self.direction = observer, -1, 1
        self.sizes: list[int] = []  # of a slot
        self.streams = False
        self.has_turned = False  # whether the latest pass had a backward half
        self._layers: list[weakref.ref[Residence]] = []

    @property
    def layers(self) -> list["Residence"]:
        return [layer for ref in self._layers if (layer := ref())]

    def add(self, layer: "Residence") -> int:
        self.sizes = list(map(max, self.sizes or layer.sizes, layer.sizes))
        self._layers.append(weakref.ref(layer))
        return len(self._layers) - 1

    def move_to(self, place: int, tokens: int) -> None:
        """Only a step down by one layer is a backward pass. Any other move down begins a new forward pass."""
        if place == self.at:
            return
        was_down, is_down = self.direction < 0, place == self.at - 1
        if not is_down and (was_down or place < self.at):
            self.has_turned = was_down
            self.observer.begin_pass(self, tokens)
        self.at, self.direction = place, -1 if is_down else 1

    def distance(self, layer: "Residence") -> float:
        """Until its next use, in passes."""
        count, ahead = len(self._layers), (layer.place - self.at) * self.direction
        return (ahead if ahead >= 0 else count - ahead) / count

    def read_ahead(self) -> None:
        coming = sorted((one for one in self.layers if not one.stays and self.distance(one) < 1), key=self.distance)
        for layer in coming[:SLOTS]:
            if layer.error is None and (layer.has_memory or self.lend_slot(layer, coming[:SLOTS])):
                layer.request()

    def lend_slot(self, layer: "Residence", wanted: Sequence["Residence"] = ()) -> bool:
        """False if every slot is busy, or has one of the `wanted` layers."""
        borrowers = [one for one in self.layers if one.has_slot]
        if len(borrowers) < SLOTS:
            layer.occupy(with_room(layer.member.new_slot, self.sizes, self.observer.is_inherited), has_slot=True)
            return True
        for other in sorted(borrowers, key=self.distance, reverse=True):
            if other not in wanted and other.is_idle:
                layer.occupy(other.vacate(), has_slot=True)
                return True
        return False


class Residence:
    """`hold` and `release` take the readers' lock, and the other methods need it."""

    def __init__(self, lane: Lane, member: Member, sizes: Sequence[int], experts: int, supply: Supply) -> None:
        self.lane, self.member, self.sizes, self.supply = lane, member, sizes, supply
        self.nbytes, self.place = sum(sizes), lane.add(self)
        self.stays = self.is_pinned = False
        self.waiting: deque[Task] = deque()
        self.running = self._holds = 0
        self._experts = experts
        self.vacate()

    @property
    def is_idle(self) -> bool:
        return not self._holds and not self.running

    @property
    def urgency(self) -> float:
        return -1 if self._holds else self.lane.distance(self)

    def occupy(self, slot: object, has_slot: bool) -> None:
        self.member.occupy(slot)
        self.has_memory, self.has_slot = True, has_slot

    def vacate(self) -> Any:
        """Gives up the memory, and any reads that have not begun."""
        self.has_memory = self.has_slot = False
        self.error: BaseException | None = None
        self._missing = set(range(self._experts))
        self.waiting.clear()
        return self.member.vacate()

    def request(self, experts: set[int] | None = None) -> None:
        """Has these experts read, by default all, unless they are there or on their way."""
        if not self.has_memory:
            self.occupy(with_room(self.member.new_slot, (), self.lane.observer.is_inherited), has_slot=False)
        if wanted := self._missing if experts is None else self._missing & experts:
            self.waiting += self.supply.tasks(None if len(wanted) == self._experts else wanted)
            self._missing = self._missing - wanted
            readers.serve(self)

    def finish(self, error: BaseException | None) -> None:
        """After each task."""
        if error is not None:
            self.error = self.error or error
            self.waiting.clear()
        elif not (self._missing or self.waiting or self.running or self.error):
            self.supply.release()
            if self.stays and not any(one.waiting or one.running for one in self.lane.layers):
                _core.release_recycled_memory()  # Loading is over, and the buffers of its reads would lie idle.

    def hold(self, expert_ids: Tensor | None = None) -> None:
        """Returns once the weights are in memory, where they stay until `release`.

        With fewer rows than experts, only those that `expert_ids` names are read, and nothing is read ahead.
        """
        with readers.lock:
            self._holds += 1
            try:
                self.lane.move_to(self.place, 0 if expert_ids is None else len(expert_ids))
                if self.lane.streams or self._missing or self.waiting or self.running or self.error:
                    self._await(expert_ids if expert_ids is not None and expert_ids.numel() < self._experts else None)
            except BaseException:
                self._holds -= 1
                raise

    def _await(self, few_ids: Tensor | None) -> None:
        start = time.perf_counter()
        if self.error and not self.running:  # It failed as it was read ahead, and the cause may have passed.
            self.vacate()
        if self.waiting:  # An exception may have left these tasks without a reader.
            readers.serve(self)
        while True:
            if self.has_memory or self.stays or self.lane.lend_slot(self):
                self.request(None if few_ids is None or self.stays else set(few_ids.flatten().tolist()))
                if few_ids is None:
                    self.lane.read_ahead()
                if not self.waiting and not self.running:
                    break
            readers.lock.wait()
        self.lane.observer.waited += 0 if self.stays else time.perf_counter() - start
        if error := self.error:
            self.vacate()  # A later use reads it again.
            raise error

    def release(self) -> None:
        with readers.lock:
            self._holds -= 1
            if self.lane.streams:
                readers.lock.notify_all()

    def pin(self) -> None:
        """Keeps the weights in memory from now on."""
        with readers.lock:
            while self.has_slot and not self.is_idle:
                readers.lock.wait()
            if self.has_slot:
                self.vacate()
            self.stays = self.is_pinned = True
        self.hold()
        self.release()
