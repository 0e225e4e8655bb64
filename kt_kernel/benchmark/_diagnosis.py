"""The machine as the runtime sees it, and what would make it faster."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from kt_kernel import _core
from kt_kernel.base._machine import cpu_flags, read_system_file

PACKAGES = ("kt-moe", "torch", "transformers", "peft", "trl", "accelerate", "datasets")
_ONLY_ON_AMD = "sse4a"
_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"


@dataclass(frozen=True)
class Facts:
    flags: set[str]
    tier: str
    tiers: list[str]
    topology: dict[str, Any]
    huge_pages: str
    numa_balancing: bool
    versions: dict[str, str | None]
    environment: dict[str, str]
    int8_pays: bool = False


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def gather(threads: int = 0, pools: int = 0) -> Facts:
    mode = re.search(r"\[(\w+)\]", read_system_file(_HUGE_PAGES))
    return Facts(
        flags=cpu_flags(),
        tier=_core.isa(),
        tiers=_core.available_isas(),
        topology=_core.describe_machine(threads, pools),
        huge_pages=mode[1] if mode else "unavailable",
        numa_balancing=read_system_file("/proc/sys/kernel/numa_balancing") not in ("", "0"),
        versions={package: _version(package) for package in (*PACKAGES, "kt-kernel")},
        environment={name: value for name, value in os.environ.items() if name.startswith(("KT_", "OMP_", "HWLOC_"))},
        int8_pays=_core.int8_products_pay(),
    )


def advise(facts: Facts) -> Iterator[str]:
    nodes, pools, quota = (facts.topology[key] for key in ("nodes", "pools", "cpu_quota"))
    threads, cores = sum(pool["threads"] for pool in pools), sum(map(len, nodes.values()))
    if facts.environment.get("KT_ISA"):
        yield f"KT_ISA forces the {facts.tier} tier. Unset it to get the fastest that this CPU has."
    elif facts.tier == "portable":
        yield "No tuned tier fits this CPU. The portable one gives the same answers, more slowly."
    if facts.environment.get("KT_PRODUCTS") == "float":
        yield "KT_PRODUCTS forces floating-point products. Unset it to get 16-bit integers where they are faster."
    was_measured = facts.tier == "avx512" or (facts.tier == "avx512_bf16" and _ONLY_ON_AMD in facts.flags)
    if facts.environment.get("KT_PRODUCTS") == "int8":
        if not facts.int8_pays or facts.tier == "amx":
            yield "KT_PRODUCTS rounds activations to 8 bits, which gains little or no speed on this CPU. Unset it."
    elif facts.int8_pays and was_measured:
        yield "This CPU is fastest in 8 bits. With quantised weights, --products int8 trades some precision for speed."
    if "amx_bf16" in facts.flags and "amx" not in facts.tiers:
        yield "The CPU has AMX, but it cannot be used. It needs Linux 5.16 or later, and a sandbox that permits it."
    if not facts.topology["hwloc"]:
        yield "This build lacks hwloc and sees one NUMA node. Install hwloc's development package and build again."
    if facts.huge_pages == "never":
        yield f"Huge pages are off, which slows every pass over the weights. As root: echo madvise > {_HUGE_PAGES}"
    if facts.numa_balancing and len(nodes) > 1:
        yield "NUMA balancing scans memory that is already in place. As root: sysctl kernel.numa_balancing=0"
    if len(pools) < sum(bool(cpus) for cpus in nodes.values()):
        yield "There are fewer pools than NUMA nodes. One pool for each node keeps every read local."
    if threads > cores:
        yield f"{threads} threads share {cores} cores. One thread for each core is fastest."
    if quota and quota < cores:
        yield f"A CPU quota allows {quota:g} of the {cores} cores. Raise the container's limit to use them all."
    if facts.environment.get("OMP_NUM_THREADS") == "1" and threads > 1:
        yield "OMP_NUM_THREADS=1 holds the optimizer and PyTorch's other work to one thread. Unset it."
    if facts.versions["kt-kernel"]:
        yield "kt-kernel is installed, and it has the same import name, kt_kernel. Give each its own environment."
    if missing := [package for package in PACKAGES[2:] if not facts.versions[package]]:
        yield f"kt-moe train needs {', '.join(missing)}: pip install {' '.join(missing)}"
