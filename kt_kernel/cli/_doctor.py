"""`kt-moe doctor`: the machine as the runtime sees it, and what would make it faster."""

import platform
from argparse import Namespace
from itertools import groupby

from kt_kernel import _core
from kt_kernel.base._machine import choose_dtype, cpu_name
from kt_kernel.base._printing import say, size
from kt_kernel.benchmark._diagnosis import PACKAGES, advise, gather

_FEATURES = (
    "avx2",
    "fma",
    "avx512f",
    "avx_vnni",
    "avx512_vnni",
    "avx512_bf16",
    "amx_bf16",
    "amx_int8",
    "asimd",
    "sve",
    "bf16",
)


def _spans(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or "none"


def run(options: Namespace) -> int:
    facts = gather(options.threads or 0, options.pools or 0)
    say("CPU", f"{cpu_name()} ({' '.join(name for name in _FEATURES if name in facts.flags) or 'baseline'})")
    say("tier", f"{facts.tier} (available: {', '.join(facts.tiers)})")
    say("products", _core.products())
    say("dense layers", choose_dtype("auto")[1])
    for node, cpus in facts.topology["nodes"].items():
        say(f"node {node}", f"usable cores: {len(cpus)}, CPUs {_spans(cpus)}")
    for number, pool in enumerate(facts.topology["pools"]):
        say(f"pool {number}", f"threads: {pool['threads']}, nodes {_spans(pool['nodes'])}")
    say("CPU quota", f"{quota:g} cores" if (quota := facts.topology["cpu_quota"]) else "none")
    say("free memory", size(_core.available_memory()))
    say("huge pages", facts.huge_pages)
    say("system", f"{platform.system()} {platform.release()}, Python {platform.python_version()}")
    say("versions", ", ".join(f"{name} {facts.versions[name] or '(not installed)'}" for name in PACKAGES))
    if facts.environment:
        say("environment", " ".join(f"{name}={value}" for name, value in facts.environment.items()))
    for line in list(advise(facts)) or ["Nothing to change."]:
        say("advice", line)
    return 0
