"""What a layer holds, at rest and over a long run."""

import gc
import random
import resource

import psutil
import pytest
import torch
from reference import Case, assert_close

import kt_kernel
from kt_kernel import _core
from kt_kernel.ops._moe import moe
from kt_kernel.ops._packed import PackedExperts

MIB = 2**20


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def filled(experts, hidden, intermediate, matrix):
    """Every matrix of every expert is `matrix`, [intermediate, hidden], or its transpose."""
    packed = PackedExperts(experts, hidden, intermediate)
    for expert in range(experts):
        for name in packed.projections:
            packed.store(expert, name, matrix.T if name == "down" else matrix)
    return packed


@pytest.mark.parametrize("shape", [(16, 2048, 768), (8, 2048, 1408), (2, 7168, 2048), (1, 4096, 14336)])
def test_a_loaded_layer_takes_little_more_than_its_weights(shape):
    experts, hidden, intermediate = shape
    matrix = torch.ones(intermediate, hidden, dtype=torch.bfloat16)
    before = resident()
    packed = filled(*shape, matrix)
    assert 0.9 <= (resident() - before) / (3 * experts * matrix.nbytes) <= 1.05
    gaps = packed.nbytes - 3 * experts * matrix.nbytes
    assert 0 < gaps <= 3 * experts * matrix.nbytes / 64


@pytest.mark.skipif(_core.available_memory() < 7 * 2**30, reason="needs 7 GiB of free memory")
@pytest.mark.slow
def test_the_last_expert_of_a_layer_beyond_4_gib():
    case = Case(experts=1, top_k=1, hidden=1024, intermediate=1024, tokens=16)
    case.lora = {}
    want = case.oracle()
    packed = filled(700, 1024, 1024, case.weights["up"][0])
    assert packed.nbytes > 2**32
    for name, weight in case.weights.items():
        packed.store(699, name, weight[0])
    case.ids += 699
    assert_close(case.run(packed), want)


def test_a_layer_larger_than_memory_is_refused_with_need_and_supply():
    with pytest.raises(MemoryError, match=r"\d+ MiB are needed for a layer's experts, but \d+ MiB are available"):
        PackedExperts(2**16, 2**15, 2**15)


def test_saved_state_larger_than_memory_is_refused_before_the_work():
    packed = PackedExperts(1, 1, 2**17)
    x = torch.zeros(2**22, 1, requires_grad=True)
    with pytest.raises(MemoryError, match=r"MiB are needed .* MiB are available"):
        moe(packed, x, torch.zeros(2**22, 4, dtype=torch.long), torch.ones(2**22, 4))


def test_recycled_memory_is_given_up_before_a_step_is_refused():
    _core.empty([MIB], [], "float32")
    assert _core.recycled_memory()["cached"] > 0
    with pytest.raises(MemoryError):
        _core.empty([2**46], [], "float32")
    assert _core.recycled_memory()["cached"] == 0


def test_scratch_stays_bounded_with_384_experts_and_32000_tokens():
    case = Case(experts=384, top_k=8, tokens=32_000, hidden=128, intermediate=64, rank=2)
    packed = case.pack()
    with kt_kernel.profile() as profile:
        got = case.run(packed)
    assert profile.stages["forward.down"].calls > 1
    assert profile.scratch_bytes <= 256 * MIB
    case.x, case.ids, case.routing, case.grad_output = (t[-50:] for t in (*case.batch, case.grad_output))
    assert_close({name: got[name][-50:] for name in ("output", "grad_input", "grad_routing")}, case.oracle())


def test_steady_steps_fault_in_no_new_pages():
    case = Case(experts=16, tokens=1024, hidden=256, intermediate=128, rank=16)
    packed = case.pack()
    for _ in range(3):
        case.run(packed)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        case.run(packed)
    # A step's tensors cover more than 900 pages. The interpreter touches a few of its own.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 20 * 20


@pytest.mark.slow
def test_2000_steps_of_changing_sizes_leave_memory_and_threads_flat():
    case = Case(tokens=400, hidden=128, intermediate=64)
    for tensor in case.lora.values():
        tensor.requires_grad_()
    wrapper, sizes = case.wrapper(exact_backward=True), random.Random(0)

    def train(steps):
        for step in range(steps):
            tokens = sizes.randint(0, case.tokens)
            batch, grad_output = [tensor[:tokens] for tensor in case.batch], case.grad_output[:tokens]
            if step % 2:
                wrapper(*batch).backward(grad_output)
            else:
                wrapper.submit_forward(*batch)
                wrapper.sync_forward()
                wrapper.backward(grad_output)
        return resident(), psutil.Process().num_threads()

    memory, threads = train(200)
    memory_after, threads_after = train(2000)
    assert memory_after - memory < 6 * MIB
    assert threads_after <= threads
