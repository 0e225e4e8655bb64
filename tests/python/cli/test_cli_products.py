"""`--products int8`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kt_kernel import _core

pytestmark = pytest.mark.filterwarnings("ignore:8-bit products")


def test_train_takes_it_and_keeps_it_on_resume(kt_moe, train_on, sums):
    for products in ("auto", "int8"):
        options = ("--weights", "int8", "--products", products, "--steps", 2, "--output", products)
        assert train_on("--data", sums, *options).status == 0
    exact, rounded = (load_file(next(Path(run).rglob("adapter_model.safetensors"))) for run in ("auto", "int8"))
    assert not all(torch.equal(exact[name], rounded[name]) for name in exact)
    assert "--products cannot change" in kt_moe("train", "--resume", "int8", "--products", "auto").cause
    assert "is for frozen" in kt_moe("train", "--method", "full", "--products", "int8").cause


def test_bench_takes_it(kt_moe, monkeypatch):
    monkeypatch.setattr(_core, "measure_ceilings", lambda threads, pools: {"flops": 1e9, "bytes": 1e9})
    options = ("--engines", "kt-moe", "--threads", 1, "--pools", 1, "--tokens", 32, "--rounds", 1, "--json", "a.json")
    reports = []
    for products in ("auto", "int8"):
        assert (
            kt_moe("bench", "4,2,128,64", "--weights", "int8", "--products", products, "--no-step", *options).status
            == 0
        )
        reports.append(json.loads(Path("a.json").read_text()))
    assert reports[1]["settings"]["products"] == "int8"
    assert reports[0]["results"][0]["error"] < reports[1]["results"][0]["error"]
