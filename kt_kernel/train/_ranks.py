"""`kt-moe train` under torchrun: every rank trains, and the first prints and writes."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kt_kernel.base._ranks import host_group, is_initialised, rank_and_world_size

_Result = TypeVar("_Result")

# The ranks wait while one of them downloads, hashes or saves terabytes. One that dies is noticed at once in any case.
_PATIENCE = timedelta(days=1)


def count_ranks() -> int:
    return rank_and_world_size()[1]


def is_first_rank() -> bool:
    return rank_and_world_size()[0] == 0


def join_ranks(device_type: str) -> torch.device:
    """Returns this rank's device once every rank has come this far."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= (found := torch.cuda.device_count()):
            raise ValueError(f"--device cuda needs a GPU for each process on this host, and PyTorch finds {found}")
        torch.cuda.set_device(device)
    if count_ranks() > 1:
        if not is_initialised():
            dist.init_process_group("nccl" if device_type == "cuda" else "gloo", timeout=_PATIENCE)
            atexit.register(dist.destroy_process_group)
        on_any_rank(False)
    return device


def on_any_rank(condition: bool) -> bool:
    """Waits for all ranks."""
    if count_ranks() == 1:
        return condition
    count = torch.tensor(int(condition))
    dist.all_reduce(count, group=host_group())
    return bool(count)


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
