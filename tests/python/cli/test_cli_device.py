"""`verify --device` and `bench --device`."""

import json
from pathlib import Path

import pytest
import torch
from tiny_models import LAYERS, write_tiny_checkpoint

from kt_kernel import _core
from kt_kernel.backends._device import DevicePass

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.mark.parametrize("device", DEVICES)
def test_verify_passes_a_sound_device(kt_moe, cli_checkpoint, device):
    outcome = kt_moe("verify", cli_checkpoint, "--device", device, "--weights", "int4", "--threads", 1)
    assert (outcome.status, outcome.out.count(" ok\n")) == (0, LAYERS), outcome.out + outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "granitemoe", "nemotron_h"])
def test_verify_takes_other_kinds_of_experts(kt_moe, tmp_path, family):
    outcome = kt_moe("verify", write_tiny_checkpoint(tmp_path / "model", family), "--device", DEVICES[-1])
    assert outcome.status == 0, outcome.out + outcome.err


def test_verify_fails_a_gradient_that_is_wrong_only_on_the_models_own_layers(kt_moe, cli_checkpoint, monkeypatch):
    def damaged(step, x, *rest, sound=DevicePass.backward):
        grad_x, *others = sound(step, x, *rest)
        return grad_x * (1 if x.shape[1] == 64 else 1.03), *others  # The check at first use has 64 columns.

    monkeypatch.setattr(DevicePass, "backward", damaged)
    outcome = kt_moe("verify", cli_checkpoint, "--device", "cpu", "--threads", 1)
    assert (outcome.status, outcome.line("result")) == (1, f"mismatch in {LAYERS} layers")


@pytest.mark.parametrize("device", DEVICES)
def test_bench_times_the_cpu_the_device_and_the_split(kt_moe, device, monkeypatch):
    monkeypatch.setattr(_core, "measure_ceilings", lambda *_: {"flops": 1e9, "bytes": 1e9})
    options = ("--tokens", 9, "--threads", 1, "--pools", 1, "--rounds", 1, "--weights", "int8", "--json", "a.json")
    outcome = kt_moe("bench", "5,2,48,24", "--device", device, *options)
    assert outcome.status == 0, outcome.err
    results = {one["placement"]: one for one in json.loads(Path("a.json").read_text())["placements"]}
    assert list(results) == ["CPU", "split", "device"]
    assert (results["CPU"]["streamed"], results["device"]["streamed"]) == (0, 5)
    assert all(f"{1e3 * one['seconds']:,.2f}" in outcome.out for one in results.values())


def test_a_device_that_is_not_there_and_options_that_would_do_nothing_are_refused(kt_moe, cli_checkpoint):
    for name in ("cuda:99", "gpu", "meta"):
        assert f"--device {name} cannot be used" in kt_moe("verify", cli_checkpoint, "--device", name).cause
    assert "takes no --engines" in kt_moe("bench", "--device", "cpu", "--engines", "peft").cause
    assert "auto or a whole number" in kt_moe("train", "--gpu-experts", "all").cause
