"""The planner of `train` and `inspect`: it measures the machine and the model, and chooses the fastest plan."""

import functools
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

import torch

from kt_kernel import _core
from kt_kernel.base._blocks import disk_speed
from kt_kernel.base._machine import count_threads_and_pools, memory_of_process
from kt_kernel.base._ranks import from_every_rank, on_any_rank, ranks_on_this_host
from kt_kernel.models._configs import unquantised
from kt_kernel.models._recognition import meta_model
from kt_kernel.ops._adamw import MOMENT_BYTES
from kt_kernel.ops.dense._linear import Layer
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.train._activations import Activations, Shape, count_activations, decoder_layers
from kt_kernel.train._footprint import Sizes
from kt_kernel.train._model import dense_dtype
from kt_kernel.train._plan import Demand, Plan, Rates
from kt_kernel.train._settings import Settings
from kt_kernel.weights._cache import BUDGET_MARGIN, FREE_MARGIN, FREE_SHARE

# What a process gains after it has planned: the trainer and its threads; and scratch memory for each pool and thread.
_LATER, _POOL_SCRATCH, _THREAD_SCRATCH = 80e6, 100e6, 10e6
# Products have nearly their full speed with the first so many rows for each expert. A model of more than `_HUGE`
# parameters is most likely streamed, and needs the second so many to hide the disk.
_ROWS, _ROWS_IF_HUGE, _HUGE = 128, 512, 100e9
_PICTURE_BYTES = 150e3  # for each token, roughly: its pixels, and its patches in one layer of a frozen tower
_USUAL_DISK = 2e9  # bytes a second, for a model that has not been downloaded
# If a rough count of the activations, in bytes for each token, layer and hidden value, is this small, it serves.
_ROUGH_BYTES, _NEGLIGIBLE = 128, 50e6


class Supply(NamedTuple):
    """The bytes that there are for this process. A plan leaves the margins at which the weight cache drops layers."""

    total: float
    margin: float

    @property
    def usable(self) -> float:
        return self.total * (1 - FREE_SHARE) - self.margin

    def needed_for(self, peak: float) -> float:
        return (peak + self.margin) / (1 - FREE_SHARE)


def memory_supply(budget: float | None, is_real: bool = True) -> Supply:
    """The ranks of a host share its memory equally, and all ranks get one answer.

    Unless the run `is_real`, the `budget` in GB may be more than this machine has.
    """
    supplies = [Supply(1e9 * budget, BUDGET_MARGIN)] if budget else []
    if is_real or not budget:
        on_any_rank(False)  # Every rank has taken what it needs so far.
        ranks = ranks_on_this_host()
        share = _core.available_memory() / ranks + memory_of_process("RssAnon")
        supplies += from_every_rank(Supply(share, FREE_MARGIN / ranks))
    return min(supplies, key=lambda supply: supply.usable)


@functools.cache
def _product_rate(threads: int) -> float:
    """Operations a second, in the best product of half a second. A whole step runs at about the same rate."""
    x, weight = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((512, 2048), (512 * threads, 2048)))
    layer = Layer(weight, None, None, None, None, 1.0, 0.0, torch.bfloat16, Threads(threads).key)
    seconds: list[float] = []
    while sum(seconds) < 0.5:
        began = time.perf_counter()
        layer.forward(x)
        seconds.append(time.perf_counter() - began)
    return 2 * len(x) * weight.numel() / min(seconds)


def _vision_bytes(sizes: Sizes, shape: Shape, dtype: torch.dtype, is_trained: bool) -> float:
    """The tower, if the model loads without it by default, and its work on a batch that is all pictures.

    A tower that is trained keeps the activations of all its layers.
    """
    whole = meta_model(config := unquantised(sizes.base.config)[0], trust_remote_code=False, with_vision=True)
    parameters, tower = whole.num_parameters() - sizes.parameters, config.vision_config
    if not is_trained:
        return parameters * dtype.itemsize + shape.tokens * _PICTURE_BYTES
    layers = getattr(tower, "depth", None) or tower.num_hidden_layers
    return parameters * (2 * dtype.itemsize + MOMENT_BYTES) + shape.tokens * _PICTURE_BYTES * layers


class Planner:
    """For one model and its longest batch. An average batch has `tokens`, and the longest held-out one `evaluated`."""

    def __init__(
        self,
        sizes: Sizes,
        settings: Settings,
        shape: Shape,
        tokens: float,
        evaluated: int = 0,
        has_pictures: bool = False,
    ) -> None:
        self.sizes, self._tokens, self._dtype = sizes, tokens, dense_dtype(settings)[0]
        self._evaluated = evaluated / shape.tokens
        self.layers = len(decoder_layers(model := sizes.base.model))
        vocabulary, hidden = model.get_input_embeddings().get_parameter("weight").shape
        layer, logits = _ROUGH_BYTES * shape.tokens * hidden, self._dtype.itemsize * shape.tokens * vocabulary
        self.is_small = self.layers * layer + logits + sizes.parameters < _NEGLIGIBLE
        if settings.device != "cpu":  # The activations are on the GPU.
            self._activations = Activations(none := [0] * self.layers, none, 0, 0, none)
        elif self.is_small:
            kept, checkpointed, results = ([layer / parts] * self.layers for parts in (1, 32, 4))
            self._activations = Activations(kept, checkpointed, layer, logits, results)
        else:
            self._activations = count_activations(sizes, settings, shape, self._dtype)
        self._threads, pools = count_threads_and_pools(settings.threads, settings.pools)
        scratch = pools * min(_POOL_SCRATCH, self._activations.working) + self._threads * _THREAD_SCRATCH
        has_tower = has_pictures and settings.device == "cpu"
        vision = _vision_bytes(sizes, shape, self._dtype, settings.method == "full") if has_tower else 0
        self._process = max(from_every_rank(memory_of_process("VmRSS") + _LATER + scratch + vision))

    def demand(self, settings: Settings, chosen: Mapping[str, int]) -> Demand:
        """`settings` may differ from the first in all that does not bear on the activations."""
        least = (1 if settings.keep_experts else 2) * self.layers if settings.gradient_checkpointing else 0
        is_free = settings.gradient_checkpointing is None and self.sizes.base.model.supports_gradient_checkpointing
        shares = ranks_on_this_host() > 1 and not settings.expert_parallel
        return Demand(
            self.sizes.footprint(settings, self._dtype, chosen),
            self._activations,
            self._process,
            self._tokens,
            self._evaluated,
            range(least, (2 * self.layers if is_free else least) + 1),
            ranks_on_this_host() if shares else 1,
        )

    def wanted_merge(self, settings: Settings) -> int:
        """Merging changes the rounding, so this depends on the model, the data and the settings alone."""
        if settings.rules < 3 or settings.device != "cpu":
            return 1
        if settings.packing and settings.batch_size == 1:  # Only one row is then checked for leaks between examples.
            return 1
        experts = max(layout.num_experts for layout in self.sizes.layouts.values())
        rows = _ROWS_IF_HUGE if self.sizes.parameters > _HUGE else _ROWS
        return math.ceil(rows * experts / self.sizes.experts_per_token / self._tokens)

    @functools.cached_property
    def _disk(self) -> float:
        return disk_speed(self.sizes.file) if self.sizes.file and not self.sizes.is_header_only else _USUAL_DISK

    def _speed(self, demand: Demand, plan: Plan) -> float:
        disk = self._disk / ranks_on_this_host() if plan.streamed else math.inf
        return demand.tokens_a_second(plan, Rates(_product_rate(self._threads), disk, self._threads))

    def speed_of(self, demand: Demand, plan: Plan) -> str:
        """In tokens a second, to two figures."""
        return f"{float(f'{self._speed(demand, plan):.2g}'):,g}"

    def fastest(self, demand: Demand, supply: float, merged: int) -> Plan:
        """That is the one with the least recomputation, unless the disk would be the limit."""
        options = demand.options(supply, merged)
        return max(options, key=functools.partial(self._speed, demand)) if options[0].streamed else options[0]
