"""Ranks on one host take different cores, on every node."""

import json
import os
import subprocess
import sys

import pytest

from kt_kernel import _core

# Loads the extension alone: torch would take seconds.
SCRIPT = """
import json, os, sys
sys.path.append(os.path.dirname(sys.argv[1]))
import _core
if len(sys.argv) > 3:
    os.sched_setaffinity(0, json.loads(sys.argv[3]))
print(json.dumps(_core.describe_machine(**json.loads(sys.argv[2]))))
"""
needs_hwloc = pytest.mark.skipif(not _core.describe_machine()["hwloc"], reason="needs hwloc")


def plan(rank, ranks, topology=None, cpus=None, **placement):
    variables = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)} | (
        {"HWLOC_SYNTHETIC": topology} if topology else {}
    )
    command = [
        sys.executable,
        "-S",
        "-c",
        SCRIPT,
        _core.__file__,
        json.dumps(placement),
        *([json.dumps(cpus)] if cpus else []),
    ]
    return json.loads(subprocess.check_output(command, env=os.environ | variables, timeout=60))


@needs_hwloc
@pytest.mark.parametrize(("ranks", "cores"), [(2, [3, 3]), (4, [2, 2, 1, 1])])
def test_ranks_divide_every_nodes_cores_and_their_siblings(ranks, cores):
    taken = []
    for rank, count in enumerate(cores):
        machine = plan(rank, ranks, "pack:2 numa:1 core:6 pu:2", threads=4 * count)
        assert machine["pools"] == [{"nodes": [node], "threads": 2 * count} for node in (0, 1)]
        cpus = [cpu for (cpu,) in machine["affinities"]]
        assert len({cpu // 2 for cpu in cpus}) == 2 * count
        taken += cpus
    assert sorted(taken) == list(range(24))


@needs_hwloc
def test_more_ranks_than_cores_share_them_evenly():
    affinities = [plan(rank, 4, "pack:1 numa:1 core:2 pu:1")["affinities"] for rank in range(4)]
    assert affinities == [[[0]], [[1]], [[0]], [[1]]]


@needs_hwloc
def test_a_rank_that_names_its_node_gets_all_of_it():
    affinities = plan(1, 2, "pack:2 numa:1 core:3 pu:1", threads=3, numa_nodes=[1])["affinities"]
    assert affinities == [[3], [4], [5]]


def test_a_rank_that_the_launcher_has_bound_keeps_its_cpus():
    cores = [cpu for cpus in _core.describe_machine()["nodes"].values() for cpu in cpus]
    if len(cores) < 3:
        pytest.skip("needs three cores")
    assert sorted(plan(1, 2, cpus=cores[:2], threads=2)["affinities"]) == sorted([cpu] for cpu in cores[:2])


@pytest.mark.parametrize(("rank", "ranks"), [(-1, 2), (2, 2), ("x", "")])
def test_variables_that_make_no_sense_are_passed_over(rank, ranks):
    assert plan(rank, ranks)["affinities"] == _core.describe_machine()["affinities"]
