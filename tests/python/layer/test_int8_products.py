"""8-bit products in a whole layer: the option, its warnings, its error and its bits."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from reference import Case, assert_close

import kt_kernel
from kt_kernel import _core
from kt_kernel.ops._formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:8-bit products")

SIZES = {"experts": 3, "hidden": 330, "intermediate": 280, "tokens": 60}


def same(one, other):
    return all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("weights", ["int8", "int4", "mxfp4"])
def test_results_are_near_the_exact_ones_with_the_same_bits_for_any_thread_count(weights):
    case = Case(**SIZES, has_bias=True)
    case.x[::3, 5] *= 50
    case.grad_output[::4, 300] *= 50
    packs = [case.pack(FORMATS[weights], "int8", threads=threads, pools=2) for threads in (2, 5)]
    found, exact = case.run(packs[0]), case.run(case.pack(FORMATS[weights]))
    assert not torch.equal(found["output"], exact["output"])
    assert same(found, case.run(packs[1]))
    for name, stack in case.weights.items():
        stack.copy_(torch.stack([packs[0].unpack(expert, name) for expert in range(case.experts)]))
    assert_close(found, case.oracle(), 0.04)


@pytest.mark.usefixtures("tier")
def test_nan_and_infinity_stay_in_their_own_tokens():
    case = Case(**SIZES)
    packed = case.pack(FORMATS["int8"], "int8")
    clean = case.run(packed)
    case.x[3, 7], case.x[20, 300], case.grad_output[41, 0] = torch.nan, torch.inf, -torch.inf
    found = case.run(packed)
    for name, spoilt in (("output", [3, 20]), ("grad_input", [3, 20, 41]), ("grad_routing", [3, 20, 41])):
        assert (found[name] != clean[name]).any(1).nonzero().flatten().tolist() == spoilt
        assert not found[name][spoilt].isfinite().any()


def test_the_wrappers_option_and_the_variable_do_the_same_and_only_to_their_own_layers(monkeypatch):
    _core.force_isa("")
    monkeypatch.delenv("KT_PRODUCTS", raising=False)
    case = Case(**SIZES)

    def step(**options):
        return case.step(case.wrapper(buffers=True, method="AMXINT8_SFT", **options))

    exact, chosen = step(), step(products="int8")
    assert same(step(), exact) and not same(chosen, exact)
    monkeypatch.setenv("KT_PRODUCTS", "int8")
    assert kt_kernel.products() == "int8"
    assert same(step(), chosen)


def test_a_pickle_keeps_the_option():
    case = Case()
    packed = case.pack(FORMATS["int4"], "int8")
    assert same(case.run(pickle.loads(pickle.dumps(packed))), case.run(packed))


@pytest.mark.parametrize("weights", ["bf16", "fp8"])
def test_other_weights_keep_their_bits(weights):
    case = Case()
    assert same(case.run(case.pack(FORMATS[weights], "int8")), case.run(case.pack(FORMATS[weights])))


def test_a_wrapper_refuses_unknown_products():
    with pytest.raises(ValueError, match="products must be one of auto, int8, not 'int4'"):
        Case().unloaded_wrapper(products="int4")


@pytest.mark.slow
def test_a_cpu_that_gains_nothing_and_weights_that_cannot_each_warn_once():
    program = """
from kt_kernel import _core
sizes = dict(experts=1, hidden=8, intermediate=8, has_bias=False, threads=1, pools=1, numa_nodes=[])
for _ in range(2):
    _core.Layer(**sizes, activation="silu", limit=float("inf"), up_limit=float("inf"), alpha=1, int8_products=True)
"""
    command, environment = [sys.executable, "-W", "always", "-c", program], os.environ | {"KT_ISA": "portable"}
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    assert said.count("neither VNNI nor AMX") == said.count("do not take BF16, FP8") == 1
