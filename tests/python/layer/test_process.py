"""Odd machines and the life of a process. Most run in a child interpreter, since they change it for good."""

import os
import platform
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from reference import Case

from kt_kernel import _core

CPUS = sorted(os.sched_getaffinity(0))
needs_hwloc = pytest.mark.skipif(not _core.describe_machine()["hwloc"], reason="built without hwloc")
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")

PRELUDE = """
import os, signal, threading, time, warnings
import torch
from reference import *
from kt_kernel import _core
case = Case(intermediate=600)

def check(**placement):
    packed = case.pack(**placement)
    assert_close(case.run(packed), case.oracle())
    return packed

def pool_threads():
    tasks = os.listdir("/proc/self/task")
    return [int(task) for task in tasks if open(f"/proc/self/task/{task}/comm").read() == "kt-moe\\n"]
"""


def run(script, before="", **env):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    code = textwrap.dedent(before) + PRELUDE + textwrap.dedent(script)
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": path} | env,
        capture_output=True,
        text=True,
        timeout=240,
    )


def assert_passed(result):
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@needs_hwloc
@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_a_pool_for_each_node_and_a_thread_for_each_core_that_the_quota_allows(nodes):
    quota = _core.describe_machine()["cpu_quota"]
    threads = min(3 * nodes, max(int(quota), 1)) if quota else 3 * nodes
    spread = sorted(len(range(node, threads, nodes)) for node in range(nodes))
    script = f"""
        machine = _core.describe_machine()
        assert [len(cores) for cores in machine["nodes"].values()] == [3] * {nodes}, machine
        assert [pool["nodes"] for pool in machine["pools"]] == [[node] for node in range({nodes})], machine
        assert sorted(pool["threads"] for pool in machine["pools"]) == {spread}, machine
        # A count that is asked for is not limited by the quota.
        pools = _core.describe_machine({3 * nodes})["pools"]
        assert [pool["threads"] for pool in pools] == [3] * {nodes}, pools
        check()
    """
    assert_passed(run(script, HWLOC_SYNTHETIC=f"numa:{nodes} core:3 pu:2"))


@pytest.mark.slow
@needs_hwloc
@pytest.mark.skipif(CPUS[:2] != [0, 1], reason="needs CPUs 0 and 1")
def test_only_the_allowed_node_is_used():
    script = """
        assert _core.describe_machine()["pools"] == [{"nodes": [1], "threads": 1}]
        check()
    """
    before = "import os; os.sched_setaffinity(0, {1})\n"
    assert_passed(run(script, before, HWLOC_SYNTHETIC="numa:2 core:1 pu:1", HWLOC_THISSYSTEM="1"))


@pytest.mark.slow
@needs_hwloc
@pytest.mark.skipif(
    CPUS[:2] != [0, 1] or not Path("/proc/self/numa_maps").exists(), reason="needs CPUs 0 and 1, and NUMA"
)
def test_dense_weights_and_shared_scratch_are_interleaved_over_the_nodes(tmp_path):
    script = f"""
        import kt_kernel
        from kt_kernel.ops._plain import PlainMatrix
        from tiny_models import write_tiny_checkpoint

        def interleaved():
            mappings = [line.split() for line in open("/proc/self/numa_maps")]
            return {{int(start, 16): "interleave" in policy for start, policy, *_ in mappings}}

        def is_interleaved(tensor):
            mappings = interleaved()
            return mappings[max(start for start in mappings if start <= tensor.data_ptr())]

        assert not any(interleaved().values())
        experts = check(threads=2, pools=2)
        assert any(interleaved().values()), "the scratch that the pools share"
        assert is_interleaved(PlainMatrix((64, 64), _core.Runtime(0, 0)).new_slot((), True))

        write_tiny_checkpoint("{tmp_path}", vocab_size=40_000, tie_word_embeddings=True)
        model = kt_kernel.from_pretrained("{tmp_path}", dtype=torch.bfloat16)
        stock = kt_kernel.from_pretrained("{tmp_path}", dtype=torch.bfloat16, dense_kernels=False)
        assert is_interleaved(model.lm_head.weight) and not is_interleaved(stock.lm_head.weight)
        assert torch.equal(model.lm_head.weight, stock.lm_head.weight)
        assert model.lm_head.weight is model.get_input_embeddings().weight

        # A plan's stand-in takes no memory, as long as its weights are never written.
        from unittest import mock
        from kt_kernel.cli import main

        with mock.patch("kt_kernel.models.dense.interleave") as interleave:
            assert not main(["inspect", "{tmp_path}"]) and not interleave.called
    """
    # Linux drops the node that this machine may lack, and keeps the policy.
    assert_passed(run(script, HWLOC_SYNTHETIC="numa:2 core:1 pu:1", HWLOC_THISSYSTEM="1"))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="needs the system call numbers")
def test_refused_binding_warns_once_and_gives_the_right_answer():
    script = """
        import ctypes, platform, struct
        # The process filters its own system calls as Docker does: sched_setaffinity, mbind and set_mempolicy get EPERM.
        calls = {"x86_64": (203, 237, 238), "aarch64": (122, 235, 237)}[platform.machine()]
        steps = [(0x20, 0, 0, 0), *[(0x15, 3 - i, 0, call) for i, call in enumerate(calls)]]
        steps += [(6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS, then PR_SET_SECCOMP
        assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check(threads=2, pools=2)
            check(threads=3)
        assert len([w for w in caught if "refused to bind" in str(w.message)]) == 1, caught
    """
    assert_passed(run(script))


@pytest.mark.slow
@needs_two_cpus
@pytest.mark.parametrize("env", [{"OMP_NUM_THREADS": "1"}, {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}], ids=str)
def test_openmp_settings_take_no_cores_away_and_the_callers_affinity_stays(env):
    script = f"""
        torch.ones(2**20).sum()
        mine = os.sched_getaffinity(0)
        assert _core.describe_machine()["nodes"] == {_core.describe_machine()["nodes"]}
        for threads in (3, 41):
            packed = check(threads=threads)
            assert len(pool_threads()) >= threads
            assert len(set().union(*map(os.sched_getaffinity, pool_threads()))) > 1
        assert os.sched_getaffinity(0) == mine
    """
    assert_passed(run(script, **env))


def test_idle_threads_burn_nothing():
    case = Case(tokens=200, intermediate=600)
    packed = case.pack(threads=2)
    case.run(packed)
    time.sleep(0.3)

    def cpu_seconds():
        ours = [t for t in psutil.Process().threads() if Path(f"/proc/self/task/{t.id}/comm").read_text() == "kt-moe\n"]
        assert ours
        return sum(thread.user_time + thread.system_time for thread in ours)

    before = cpu_seconds()
    time.sleep(2)
    assert cpu_seconds() - before < 0.02


@pytest.mark.slow
def test_a_child_forked_in_the_middle_of_a_step_can_train():
    script = """
        torch.set_num_threads(1)  # PyTorch's own OpenMP team does not survive a fork
        wrapper, busy = case.wrapper(buffers=True, cpuinfer_threads=3), case.wrapper(cpuinfer_threads=3)
        want = case.step(wrapper)
        for _ in range(10):
            busy.submit_forward(*(t.repeat(100, 1) for t in case.batch), save_for_backward=False)
            time.sleep(0.002)
            if (child := os.fork()) == 0:
                signal.alarm(100)
                assert_same_bits(case.step(wrapper), want)
                wrapper.submit_forward(*case.batch)
                assert torch.equal(wrapper.sync_forward(), want["output"])
                del wrapper, busy
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            busy.sync_forward()
    """
    assert_passed(run(script))


@pytest.mark.slow
def test_a_child_can_write_the_weights_that_its_parent_was_reading_as_it_forked():
    script = """
        torch.set_num_threads(1)
        packed, running = case.pack(threads=2), True
        matrix, want = packed.unpack(0, "up"), case.run(packed)

        def read():
            while running:
                packed.unpack(0, "up")

        (reader := threading.Thread(target=read, daemon=True)).start()
        for _ in range(10):
            time.sleep(0.002)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                packed.store(0, "up", matrix)
                assert_same_bits(case.run(packed), want)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        running = False
        reader.join()
    """
    assert_passed(run(script))


@pytest.mark.slow
def test_ctrl_c_in_a_step_leaves_the_layer_working_and_exit_waits_for_work_in_flight():
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        wrapper = case.wrapper(buffers=True)
        long = [t.repeat(200, 1) for t in case.batch]
        try:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                wrapper.forward(*long)
                wrapper.backward(long[0])
        except KeyboardInterrupt:
            wrapper.clear_saved()
        assert_close(case.step(wrapper), case.oracle())
        wrapper.submit_forward(*long)
        del wrapper
    """
    assert_passed(run(script))
