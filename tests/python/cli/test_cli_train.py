import json
import re
from pathlib import Path

import pytest
import torch
from cli_support import SUMS, adapter, assert_same_adapter, loss_table, losses, stock_loss
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import write_tiny_checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

import kt_kernel
from kt_kernel.backends import _split
from kt_kernel.train import _preparation, _settings
from kt_kernel.weights._linear import packed_linear_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_the_demo_learns_and_leaves_an_adapter_that_stock_peft_loads(kt_moe):
    outcome = kt_moe("train", "--steps", 8, "--batch-size", 2, "--eval-fraction", 0.005)
    before, after = losses(outcome)
    assert after < 0.9 * before
    assert f"tokens/s on the {kt_kernel.isa()} tier" in outcome.line("speed")
    assert (outcome.line("step").startswith("8 of 8"), outcome.err) == (True, "")
    folder = outcome.line("adapter")
    base = json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), folder)
    entry = json.loads(Path("output/run-1/demo-text.jsonl").read_text().splitlines()[0])["text"]
    ids = AutoTokenizer.from_pretrained(folder)(entry, return_tensors="pt")["input_ids"]
    assert model(input_ids=ids, labels=ids).loss < 0.9 * before


def test_the_reported_losses_are_those_of_stock_peft_on_the_completions(train, cli_checkpoint, sums):
    before, after = losses(train("--eval-data", sums, "--output", "run", "--alpha", 5, "--rslora", "--batch-size", 7))
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(cli_checkpoint), "run/adapter")

    config = model.peft_config["default"]
    assert (config.r, config.lora_alpha, config.use_rslora) == (3, 5, True)
    assert after == pytest.approx(stock_loss(model, SUMS), rel=0.005)
    with model.disable_adapter():
        assert before == pytest.approx(stock_loss(model, SUMS), rel=0.005)
    assert after < 0.8 * before


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--steps", 1), ("--epochs", 1, "--batch-size", 1000, "--schedule", "constant")])
def test_a_run_of_one_step_learns(train, options):
    assert train(*options, "--output", "run").line("step").startswith("1 of 1")
    assert all(tensor.any() for name, tensor in adapter("run").items() if "lora_B" in name)


@pytest.mark.slow
@pytest.mark.parametrize("skip", [False, True])
def test_skip_lora_trains_everything_but_the_experts(train, skip):
    assert train("--steps", 2, "--pools", 2, "--output", "run", *["--skip-lora"] * skip).status == 0
    moved = {("experts" in name, bool(tensor.any())) for name, tensor in adapter("run").items() if "lora_B" in name}
    assert moved == {(False, True), (True, not skip)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ((), {"linear.forward", "attention.backward"}),
        (("--dense-weights", "int8"), {"linear.forward", "attention.backward"}),
        (("--no-dense-kernels",), set()),
    ],
)
def test_the_dense_layers_run_where_the_options_say(train, monkeypatch, tmp_path, options, stages):
    options += ("--model", write_tiny_checkpoint(tmp_path / "wide", hidden_size=64))
    loaded, load = [], kt_kernel.from_pretrained
    monkeypatch.setattr(kt_kernel, "from_pretrained", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[0])
    with kt_kernel.profile() as profile:
        before, after = losses(train("--steps", 3, "--dtype", "bfloat16", "--schedule", "constant", *options))
    assert after < before
    assert profile.stages.keys() & {"linear.forward", "attention.backward"} == stages
    assert any(packed_linear_of(weight) for weight in loaded[0].parameters()) == ("int8" in options)


@pytest.mark.slow
def test_kept_experts_are_computed_once(train):
    def forwards(*options):
        with kt_kernel.profile() as profile:
            assert train("--steps", 2, "--gradient-checkpointing", *options).status == 0
        return profile.stages["forward.gate_up"].calls, profile.stages["backward.down"].calls

    repeated, backwards = forwards()
    assert forwards("--keep-experts") == (repeated - backwards, backwards)
    assert "needs --gradient-checkpointing" in train("--keep-experts").cause
    assert "--no-dense-kernels" in train("--dense-weights", "int8", "--no-dense-kernels").cause


@pytest.mark.slow
@pytest.mark.parametrize(("family", "weights"), [("llama4_text", "auto"), ("gpt_oss", "int4")])
def test_other_families_and_formats_train(train, tmp_path, family, weights):
    folder = write_tiny_checkpoint(tmp_path / "model", family)
    before, after = losses(train("--model", folder, "--weights", weights, "--steps", 4))
    assert after < before


def test_an_option_that_needs_ranks_or_a_gpu_is_refused_without_them(train, monkeypatch):
    assert "torchrun" in train("--expert-parallel").cause
    assert "needs --device cuda" in train("--gpu-experts", 2).cause
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert "PyTorch finds 0" in train("--device", "cuda").cause


@pytest.mark.slow
def test_resident_experts_are_chosen_and_the_run_learns_alike_with_the_cpu_standing_in(train, monkeypatch):
    chosen, choose = [], kt_kernel.choose_gpu_experts
    expected = losses(train())
    monkeypatch.setattr(_settings, "_checked", lambda settings, given: settings)
    monkeypatch.setattr(kt_kernel, "choose_gpu_experts", lambda model: chosen.extend(choose(model).values()))
    found = losses(train("--gpu-experts", 2))
    assert [len(ids) for ids in chosen] == [2, 2]
    assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_automatic_split_whatever_the_rates_are_then(train, kt_moe, monkeypatch):
    options = ("--gpu-experts", "auto", "--schedule", "constant", "--warmup", 0, "--dropout", 0.1)
    monkeypatch.setattr(_settings, "_checked", lambda settings, given: settings)
    monkeypatch.setattr(_split, "measure", lambda *_: _split.Rates((1, 0), (1, 0), 1e-3))
    split = train(*options, "--steps", 2, "--output", "whole").line("GPU experts")
    assert re.match("0 resident and [1-9] streamed", split)
    train(*options, "--steps", 1, "--output", "run")
    monkeypatch.setattr(_split, "measure", lambda *_: _split.Rates((1e-3, 0), (1, 0), 1))
    assert kt_moe("train", "--resume", "run", "--steps", 2).line("GPU experts") == split
    assert_same_adapter("run", "whole")
    changed = kt_moe("train", "--resume", "run", "--steps", 3, "--gpu-experts", 1)
    assert changed.line("GPU experts") == "2 resident and 0 streamed, in 2 layers"


@needs_cuda
@pytest.mark.parametrize("gpu_experts", [0, 2, "auto"])
def test_a_run_on_a_gpu_follows_one_on_the_cpu_and_resumes(train, kt_moe, gpu_experts):
    options = ("--schedule", "constant", "--warmup", 0, "--gradient-checkpointing")
    expected = losses(train(*options, "--steps", 6))
    on_gpu = ("--device", "cuda", "--gpu-experts", gpu_experts, "--output", "run")
    halfway = losses(train(*options, *on_gpu, "--steps", 3))
    assert halfway[1] > 1.03 * expected[1]
    assert losses(kt_moe("train", "--resume", "run", "--steps", 6)) == pytest.approx(expected, rel=0.01)


@needs_cuda
def test_dense_layers_on_a_gpu_train_in_bfloat16_by_default(train):
    outcome = train("--steps", 4, "--device", "cuda", "--dtype", "auto")
    before, after = losses(outcome)
    assert outcome.line("dense layers") == "bfloat16, on the GPU"
    assert after < before


def test_a_diverged_run_stops_and_saves_nothing_broken(train):
    assert "not finite" in train("--learning-rate", 1e30, "--save-steps", 1, "--output", "run").cause
    assert not Path("run/adapter").exists()
    for path in Path("run").rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(path).values())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--data", "absent.jsonl"), "absent.jsonl: No such file"),
        (("--data", "."), "Is a directory"),
        (("--model", "./absent"), "no folder ./absent"),
        (("--model", "."), "no config.json"),
        (("--rank", "0"), "--rank"),
        (("--learning-rate", "nan"), "--learning-rate"),
        (("--encoding", "latin-99"), "not a text encoding"),
        (("--steps", "1", "--epochs", "1"), "not allowed with"),
        (("--resume", "nowhere"), "no run to resume"),
        (("--max-length", "3"), "anything to learn"),
        (("--target-modules", "absent_proj"), "absent_proj"),
        (("--target-modules", "down_proj", "--skip-lora"), "nothing is left to train"),
        (("--output", "sums.jsonl"), "sums.jsonl"),
        (("--split", "test"), "--split needs --dataset"),
        (("--beta", "0.2"), "--beta needs --dpo"),
        (("--dpo",), 'line 1: a record needs "chosen" and "rejected"'),
        (("--dpo", "--packing"), "does not go with --packing"),
        (("--columns", "promt=a"), "'promt' is not one of"),
        (("--columns", "prompt"), "FIELD=COLUMN"),
        (("--date", "31/01/2026"), "not a date"),
        (("--report-to", "nobody"), "--report-to nobody: no such tracker"),
        (("--dry-run", "--resume", "run"), "for a new run"),
        (("--config", "absent.yaml"), "absent.yaml: No such file"),
    ],
)
def test_bad_input_gives_one_line_with_the_cause(train, options, cause):
    assert cause in train(*options).cause
    assert not list(Path().glob("output/*"))


def test_packages_that_are_too_old_are_named(train, monkeypatch):
    monkeypatch.setattr(_preparation, "version", lambda name: "0.24.0" if name == "trl" else "99")
    assert train().cause.endswith("cannot use trl 0.24.0: pip install 'trl>=1.20'")


def test_the_losses_reach_the_table_the_plot_and_a_tracker(train):
    before, after = losses(train("--output", "run", "--batch-size", 13, "--report-to", "tensorboard"))
    first, *steps = loss_table("run")
    assert [row["step"] for row in (first, *steps)] == ["0", "1", "2", "3"]
    assert [float(row["held_out_loss"]) for row in (first, steps[-1])] == pytest.approx([before, after], abs=1e-4)
    assert float(steps[0]["loss"]) == pytest.approx(before, rel=0.1)
    events = EventAccumulator(str(next(Path("run/runs").iterdir()))).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([float(row["loss"]) for row in steps])
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_dry_run_shows_what_would_be_learned_and_keeps_nothing(train_on, write):
    records = [{"prompt": f"\x1b{number}:", "completion": "ab"} for number in range(10)]
    options = ("--eval-fraction", 0, "--epochs", 2, "--accumulation", 2, "--output", "deep/run", "--dry-run")
    outcome = train_on("--data", write(records), *options)
    assert outcome.status == 0, outcome.err
    assert "| \\x1b0:[[ab<|im_end|>]]\n" in outcome.out
    assert outcome.line("tokens").startswith("30 of 60 are learned; 6 to 6 in an example")
    assert re.match(r"about \d+:\d\d:\d\d for 4 steps", outcome.line("time"))
    assert re.match(r"[\d.]+ [MG]B at the peak", outcome.line("memory"))
    assert [path.name for path in Path().iterdir()] == ["data.jsonl"]
