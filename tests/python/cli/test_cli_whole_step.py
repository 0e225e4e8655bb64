"""The whole step of `kt-moe bench`, and the shares of its parts."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from tiny_models import tiny_model

import kt_kernel
from kt_kernel import _core
from kt_kernel.benchmark import _shapes, _stopwatch
from kt_kernel.benchmark._stopwatch import PARTS, Stopwatch
from kt_kernel.benchmark._whole_step import config_of
from kt_kernel.models._recognition import meta_model, offloadable

QUICK = ("--engines", "kt-moe", "--threads", 1, "--pools", 1, "--rounds", 1, "--json", "a.json")


@pytest.fixture(autouse=True)
def no_ceilings(monkeypatch):
    monkeypatch.setattr(_core, "measure_ceilings", lambda *_: {"flops": 1e9, "bytes": 1e9})


def report():
    return json.loads(Path("a.json").read_text())


def test_each_part_gets_the_time_of_its_own_forward_and_backward(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_stopwatch, "time", clock)

    class Costly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, cost):
            ctx.cost = cost
            clock.now += cost
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            clock.now += 2 * ctx.cost
            return grad, None

    def charge(name, cost):
        def hook(_module, _inputs, output):
            is_pair = isinstance(output, tuple)
            return (Costly.apply(output[0], cost), *output[1:]) if is_pair else Costly.apply(output, cost)

        backbone.get_submodule(name).register_forward_hook(hook)

    model = kt_kernel.offload_experts(tiny_model("qwen3_5_moe_text"), threads=1)
    backbone, model = model.model, kt_kernel.get_peft_model(model, LoraConfig(target_modules="all-linear"))
    costs = {"0.mlp.experts": 1, "0.linear_attn.out_proj": 10, "1.self_attn": 100, "0.linear_attn": 1000, "1.mlp": 1e6}
    for name, cost in costs.items():
        charge(f"layers.{name}", cost)
    watch = Stopwatch(backbone)
    with watch.timing("head and loss"):
        watch.claim(loss := Costly.apply(model(input_ids=torch.arange(9)[None]).logits.sum(), 1e4))
    loss.backward()
    with watch.timing("optimizer"):
        clock.now += 3e5
    assert watch.seconds == {part: 3 * 10**power for power, part in enumerate(PARTS)}


def test_the_step_is_in_the_table_and_in_version_1_of_the_json(kt_moe):
    outcome = kt_moe("bench", "5,2,48,24", "--tokens", "9,20", *QUICK)
    assert outcome.status == 0, outcome.err
    assert report()["version"] == 1 and len(report()["results"]) == 2
    assert [(step["model"], step["tokens"]) for step in report()["steps"]] == [("5,2,48,24", 9), ("5,2,48,24", 20)]
    for step in report()["steps"]:
        assert sum(step["shares"].values()) == pytest.approx(1)
        assert [part for part in PARTS if not step["shares"][part]] == ["delta rule"]
        assert f"{step['shares']['experts']:.1%}" in outcome.out


def test_version_1_of_the_json_keeps_every_key_that_a_release_wrote(kt_moe):
    released = {
        "machine": "cpu tier torch",
        "settings": "rank weights products peer_dtype",
        "shapes": "name experts top_k hidden intermediate",
        "ceilings": "threads pools flops bytes",
        "results": "shape tokens engine threads pools seconds limit_seconds bound error fraction_of_limit",
        "steps": "model layers vocabulary tokens threads pools seconds shares",
    }
    assert kt_moe("bench", "5,2,48,24", "--tokens", 9, *QUICK).status == 0
    for name, keys in released.items():
        part = report()[name]
        assert set(keys.split()) <= set(part[0] if isinstance(part, list) else part)


def test_a_checkpoint_takes_the_stand_ins_place(kt_moe, cli_checkpoint):
    assert kt_moe("bench", "5,2,48,24", "--tokens", 9, "--model", cli_checkpoint, *QUICK).status == 0
    assert [(step["model"], step["layers"]) for step in report()["steps"]] == [(str(cli_checkpoint), 2)]


def test_a_stand_in_too_large_for_memory_leaves_the_layers_figures(kt_moe, monkeypatch):
    monkeypatch.setattr(_core, "available_memory", iter([10**9, 0, 0]).__next__)
    outcome = kt_moe("bench", "5,2,48,24", "--tokens", 9, *QUICK)
    assert outcome.status == 0 and "of memory" in outcome.line("whole step")
    assert len(report()["results"]) == 1 and report()["steps"] == []


@pytest.mark.parametrize("shape", _shapes.NAMED.values(), ids=_shapes.NAMED)
def test_every_layer_of_a_stand_in_has_its_shape(shape):
    config = config_of(shape)
    layouts = [layout for _, layout in offloadable(meta_model(config, trust_remote_code=False))]
    sizes = [(layout.num_experts, layout.hidden_size, layout.intermediate_size) for layout in layouts]
    assert sizes == [(shape.experts, shape.hidden, shape.intermediate)] * config.num_hidden_layers
    assert config.num_experts_per_tok == shape.top_k


@pytest.mark.slow
@pytest.mark.parametrize("name", _shapes.NAMED)
def test_every_familys_stand_in_trains(kt_moe, monkeypatch, name):
    monkeypatch.setitem(_shapes.NAMED, name, replace(_shapes.NAMED[name], experts=16, hidden=256, intermediate=32))
    outcome = kt_moe("bench", name, "--tokens", 8, *QUICK)
    assert outcome.status == 0, outcome.err
    (step,) = report()["steps"]
    assert [part for part in PARTS if not step["shares"][part]] == ["delta rule"] * (name != "qwen3.5-35b")
