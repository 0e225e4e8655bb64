"""`doctor` and `bench`."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kt_kernel
from kt_kernel import _core
from kt_kernel.base import _machine
from kt_kernel.benchmark import _diagnosis, _engines
from kt_kernel.benchmark._diagnosis import Facts, advise
from kt_kernel.benchmark._layer import limit
from kt_kernel.benchmark._shapes import Shape
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import Placement

POOLS = [{"nodes": [0], "threads": 2}, {"nodes": [1], "threads": 2}]
TOPOLOGY = {"hwloc": True, "nodes": {0: [0, 1], 1: [2, 3]}, "cpu_quota": None, "pools": POOLS}
VERSIONS = dict.fromkeys(("transformers", "peft", "trl", "accelerate", "datasets"), "1") | {"kt-kernel": None}
SOUND = Facts({"avx2"}, "avx2", ["portable", "avx2"], TOPOLOGY, "madvise", False, VERSIONS, {})


@pytest.fixture
def fixed_ceilings(monkeypatch):
    monkeypatch.setattr(_core, "measure_ceilings", lambda threads, pools: {"flops": threads * 1e9, "bytes": 1e9})


@pytest.mark.slow
def test_doctor_runs_as_a_module_and_describes_this_machine():
    command = [sys.executable, "-m", "kt_kernel.cli", "doctor", "--threads", "3", "--pools", "2"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    facts = {line[:14].strip(): line[14:] for line in lines}
    assert facts["tier"].startswith(f"{_core.isa()} (")
    assert facts["products"] == _core.products()
    assert sorted(facts[f"pool {number}"][:10] for number in (0, 1)) == ["threads: 1", "threads: 2"]
    assert torch.__version__.partition("+")[0] in facts["versions"]
    assert {"CPU", "huge pages", "advice"} <= facts.keys()


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"tier": "portable"}, "No tuned tier"),
        ({"environment": {"KT_ISA": "avx2"}}, "KT_ISA"),
        ({"environment": {"KT_PRODUCTS": "float"}}, "KT_PRODUCTS"),
        ({"environment": {"KT_PRODUCTS": "int8"}}, "little or no speed"),
        ({"int8_pays": True, "tier": "avx512_bf16", "flags": {"sse4a"}}, "--products int8"),
        ({"int8_pays": True, "tier": "amx", "environment": {"KT_PRODUCTS": "int8"}}, "little or no speed"),
        ({"environment": {"OMP_NUM_THREADS": "1"}}, "OMP_NUM_THREADS"),
        ({"flags": {"amx_bf16"}}, "has AMX"),
        ({"huge_pages": "never"}, "Huge pages"),
        ({"numa_balancing": True}, "NUMA balancing"),
        ({"topology": TOPOLOGY | {"hwloc": False}}, "hwloc"),
        ({"topology": TOPOLOGY | {"cpu_quota": 1.5}}, "1.5 of the 4"),
        ({"topology": TOPOLOGY | {"pools": POOLS[:1]}}, "fewer pools"),
        ({"topology": TOPOLOGY | {"pools": POOLS * 2}}, "8 threads share 4"),
        ({"versions": VERSIONS | {"trl": None}}, "pip install trl"),
        ({"versions": VERSIONS | {"kt-kernel": "0.7"}}, "same import name"),
    ],
)
def test_each_fault_of_a_machine_gets_its_own_advice(change, advice):
    (only,) = advise(replace(SOUND, **change))
    assert advice in only


@pytest.mark.parametrize(
    ("tier", "flags", "was_measured_to_pay"),
    [
        pytest.param("amx", "amx_bf16 amx_int8 avx512_bf16 avx512_vnni avx_vnni", False, id="Sapphire Rapids"),
        pytest.param("avx512_bf16", "amx_bf16 amx_int8 avx512_bf16 avx512_vnni", False, id="AMX that is not permitted"),
        pytest.param("avx512_bf16", "avx512_bf16 avx512_vnni", False, id="Cooper Lake"),
        pytest.param("avx512", "avx512f avx512_vnni", True, id="Ice Lake"),
        pytest.param("avx2", "avx2 avx_vnni", False, id="Alder Lake"),
        pytest.param("avx512_bf16", "avx512_bf16 avx512_vnni sse4a", True, id="Zen 4"),
    ],
)
def test_doctor_advises_8_bit_products_only_where_they_paid(kt_moe, monkeypatch, tier, flags, was_measured_to_pay):
    """Each of these CPUs has the instructions."""
    monkeypatch.delenv("KT_PRODUCTS", raising=False)
    monkeypatch.setattr(_diagnosis, "cpu_flags", lambda: set(flags.split()))
    monkeypatch.setattr(_core, "isa", lambda: tier)
    monkeypatch.setattr(_core, "int8_products_pay", lambda: True)
    outcome = kt_moe("doctor")
    assert (outcome.line("tier").split()[0], "--products int8" in outcome.out) == (tier, was_measured_to_pay)


@pytest.mark.parametrize(("flags", "dtype"), [({"avx2", "avx512f"}, torch.float32), ({"avx512_bf16"}, torch.bfloat16)])
def test_pytorch_takes_bf16_only_where_the_cpu_has_it(monkeypatch, tier, flags, dtype):
    monkeypatch.setattr(_machine, "cpu_flags", lambda: flags)
    assert _machine.choose_dtype("auto", has_dense_kernels=False)[0] == dtype
    assert _machine.choose_dtype("auto")[0] == (dtype if kt_kernel.isa() == "portable" else torch.bfloat16)


def test_the_limit_is_the_slower_of_arithmetic_and_reading_the_used_experts():
    shape, ids = Shape("", 100, 2, 1000, 500), torch.tensor([[0, 7], [7, 9], [9, 0], [0, 9]])
    flops = 8 * (4 * 1_500_000 + 6 * 10 * (1000 + 2 * 500 + 500 + 1000))
    assert limit(shape, 10, ids, 1e8, {"flops": 1e6, "bytes": 1e9}) == (flops / 1e6, "compute")
    assert limit(shape, 10, ids, 1e8, {"flops": 1e12, "bytes": 1e9}) == (2 * 3 * 1e8 / 1e9, "memory")
    assert limit(shape, 10, ids, 1e3, {"flops": 1e12, "bytes": 1}) == (flops / 1e12, "compute")


def test_the_engines_compute_the_same_step():
    shape = Shape("", 5, 2, 48, 24)
    layer = _engines.Layer(shape, rank=3)
    engines = [_engines.pytorch(layer, torch.float32), _engines.peft(layer, torch.float32)]
    engines.append(_engines.kt_moe(layer, Placement(), "bf16"))
    plain, *others = (engine.step(_engines.Batch.draw(shape, 40, engine.dtype)) for engine in engines)
    norms = [torch.stack(plain[3 + adapter :: 4]).norm().item() for adapter in range(4)]
    for other in others:
        assert all((got - want).norm() < 0.01 * want.norm() for got, want in zip(other[:3], plain[:3], strict=True))
        assert [grad.float().norm().item() for grad in other[3:]] == pytest.approx(norms, rel=0.01)


@pytest.mark.slow
def test_bench_covers_every_case_in_a_table_json_and_a_plot(kt_moe, fixed_ceilings):
    sweep = ("--threads", "1,2", "--pools", "1,2", "--tokens", "9", "--rounds", 1)
    outcome = kt_moe("bench", "5,2,48,24", *sweep, "--json", "out/a.json", "--plot", "out/a.svg")
    assert outcome.status == 0, outcome.err
    results = json.loads(Path("out/a.json").read_text())["results"]
    cases = [("kt-moe", 1), ("kt-moe", 2), ("pytorch", None), ("peft", None)]
    assert [(r["threads"], r["engine"], r["pools"]) for r in results] == [(t, *case) for t in (1, 2) for case in cases]
    flops = 18 * (4 * 3 * 48 * 24 + 6 * 16 * (2 * 48 + 3 * 24))
    for result in results:
        assert result["fraction_of_limit"] == pytest.approx(flops / (result["threads"] * 1e9) / result["seconds"])
        assert f"{1e3 * result['seconds']:,.2f}" in outcome.out
    assert "kt-moe, 2 threads, 1 pool" in Path("out/a.svg").read_text()


@pytest.mark.slow
def test_bench_measures_this_machine_for_the_chosen_engine_alone(kt_moe):
    options = ("--engines", "kt-moe", "--threads", 1, "--pools", 1, "--rounds", 1, "--json", "a.json")
    assert kt_moe("bench", "5,2,48,24", "--no-step", *options).status == 0
    (result,) = json.loads(Path("a.json").read_text())["results"]
    assert result["limit_seconds"] > 0


@pytest.mark.parametrize("weights", ["fp8", "int8", "int4", "mxfp4"])
def test_bench_runs_the_format_asked_for(kt_moe, fixed_ceilings, weights):
    options = ("--engines", "kt-moe", "--threads", 1, "--pools", 1, "--tokens", 4, "--rounds", 1, "--json", "a.json")
    assert kt_moe("bench", "4,2,128,64", "--weights", weights, "--no-step", *options).status == 0
    assert json.loads(Path("a.json").read_text())["results"][0]["error"] > 0.006  # More than BF16's rounding.


def test_bench_publishes_no_time_for_a_wrong_answer(kt_moe, fixed_ceilings, monkeypatch):
    store = PackedExperts.store
    monkeypatch.setattr(PackedExperts, "store", lambda self, expert, *rest: store(self, expert ^ 1, *rest))
    assert "is wrong" in kt_moe("bench", "4,2,48,24", "--engines", "kt-moe").cause


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["qwen"], "qwen3-30b"),
        (["2,3,8,8"], "has only 2"),
        (["4,2,0,8"], "EXPERTS,TOP_K"),
        (["50000,2,60000,60000"], "GB is available"),
        (["--engines", "jax"], "pytorch"),
        (["--threads", "1,,2"], "--threads"),
        (["--plot", "a.txt"], ".png"),
        (["--json", "."], "is a folder"),
        (["--model", "a/b", "--no-step"], "not allowed with"),
        (["--model", "a/b", "--engines", "peft"], "needs kt-moe"),
    ],
)
def test_bench_refuses_bad_input_before_it_measures(kt_moe, options, cause):
    outcome = kt_moe("bench", *options)
    assert cause in outcome.cause
    assert not outcome.out
