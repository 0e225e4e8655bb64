"""Who this process is among the ranks, the Gloo groups that carry their host tensors, and how they agree."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_host_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()
_Result = TypeVar("_Result")


def is_initialised() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    """A model is often loaded before Trainer or Accelerate starts the group. The launcher's variables tell then."""
    if is_initialised():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def ranks_on_this_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def neighbours() -> range:
    """The ranks on this host, with this one. Launchers number them in a row."""
    count = ranks_on_this_host()
    first = rank_and_world_size()[0] - int(os.environ.get("LOCAL_RANK", 0)) % count
    return range(first, first + count)


def host_group(group: Any = None) -> Any:
    """A Gloo group with the ranks and the time limit of `group`, by default all. They make it together, at first use.

    It is never `group` itself: that may be NCCL's, and DDP sends on it at moments of its own choosing.
    """
    if not is_initialised():
        raise RuntimeError(
            "torch.distributed has not been started: create the Trainer or the Accelerator, or call "
            "torch.distributed.init_process_group, before the model's first forward"
        )
    group = group or dist.group.WORLD
    if group not in _host_groups:
        store = group.get_group_store() if hasattr(group, "get_group_store") else None  # older torches lack it
        _host_groups[group] = dist.new_group(
            dist.get_process_group_ranks(group),
            timeout=store and store.timeout,
            backend="gloo",
            use_local_synchronization=group.size() < dist.get_world_size(),
        )
    return _host_groups[group]


def count_ranks() -> int:
    return rank_and_world_size()[1]


def is_first_rank() -> bool:
    return rank_and_world_size()[0] == 0


def on_any_rank(condition: bool) -> bool:
    """Waits for all ranks."""
    if count_ranks() == 1:
        return condition
    count = torch.tensor(int(condition))
    dist.all_reduce(count, group=host_group())
    return bool(count)


def from_every_rank(value: _Result) -> list[_Result]:
    values = [value] * count_ranks()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=host_group())
    return values


def from_first_rank(work: Callable[[], _Result]) -> _Result:
    """The first rank does the work. Every rank gets its result, or its error."""
    if count_ranks() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if is_first_rank():
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0, group=host_group())
    if outcome[1]:
        raise outcome[1]
    return outcome[0]
