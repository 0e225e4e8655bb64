"""PyTorch's threads under a CPU quota, such as that of `docker --cpus`."""

import os

import torch

from kt_kernel import _core


def fit_torch_to_quota() -> None:
    """Gives PyTorch the kernels' default count. By itself it takes every core of the host, and gets throttled.

    A lower count is kept, and so is one that the environment sets.
    """
    machine = _core.describe_machine()
    if machine["cpu_quota"] and not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        allowed = sum(pool["threads"] for pool in machine["pools"])
        if torch.get_num_threads() > allowed:
            torch.set_num_threads(allowed)
