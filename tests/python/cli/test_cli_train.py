import json
import re
import signal
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny_models import write_tiny_checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

import kt_kernel
from kt_kernel.cli import _train
from kt_kernel.cli._progress import Progress

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture
def train(kt_moe, cli_checkpoint, sums):
    common = ("--model", cli_checkpoint, "--data", sums, "--rank", 3, "--learning-rate", 0.01, "--dtype", "float32")
    return lambda *options: kt_moe("train", *common, *options)


def losses(outcome):
    assert outcome.status == 0, outcome.err
    return [float(number) for number in re.findall(r"\d+\.\d+", outcome.line("held-out loss"))]


def adapter(folder):
    return load_file(Path(folder, "adapter", "adapter_model.safetensors"))


def test_the_demo_learns_and_leaves_an_adapter_that_stock_peft_loads(kt_moe):
    outcome = kt_moe("train", "--steps", 8, "--batch-size", 2, "--eval-fraction", 0.005)
    before, after = losses(outcome)
    assert after < 0.9 * before
    assert f"tokens/s on the {kt_kernel.isa()} tier" in outcome.line("speed")
    assert "8/8" in outcome.err
    folder = outcome.line("adapter")
    base = json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), folder)
    entry = json.loads(Path("output/run-1/demo-text.jsonl").read_text().splitlines()[0])["text"]
    ids = AutoTokenizer.from_pretrained(folder)(entry, return_tensors="pt")["input_ids"]
    assert model(input_ids=ids, labels=ids).loss < 0.9 * before


def test_the_reported_losses_are_those_of_stock_peft_on_the_completions(train, cli_checkpoint, sums):
    before, after = losses(train("--eval-data", sums, "--output", "run", "--alpha", 5, "--rslora", "--batch-size", 7))
    tokenizer = AutoTokenizer.from_pretrained(cli_checkpoint)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(cli_checkpoint), "run/adapter")

    @torch.no_grad()
    def stock_loss():
        surprises = []
        for record in map(json.loads, sums.read_text().splitlines()):
            ids = torch.tensor(tokenizer.encode(record["prompt"] + record["completion"] + tokenizer.eos_token))
            each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            surprises.append(each[len(record["prompt"]) - 1 :])
        return torch.cat(surprises).mean().item()

    config = model.peft_config["default"]
    assert (config.r, config.lora_alpha, config.use_rslora) == (3, 5, True)
    assert after == pytest.approx(stock_loss(), rel=0.005)
    with model.disable_adapter():
        assert before == pytest.approx(stock_loss(), rel=0.005)
    assert after < 0.8 * before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_to_the_same_bits(train, kt_moe, monkeypatch, number):
    options = ("--steps", 6, "--batch-size", 5, "--accumulation", 2, "--dropout", 0.1, "--gradient-checkpointing")
    whole = train(*options, "--output", "whole")
    begin = Progress.on_step_begin

    def interrupt(self, args, state, control, **extras):
        begin(self, args, state, control)
        if state.global_step == 2:
            signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "on_step_begin", interrupt)
        stopped = train(*options, "--output", "parts")
    assert stopped.status == 130
    assert stopped.line("stopped").endswith("kt-moe train --resume parts")
    Path("parts/checkpoints/checkpoint-5").mkdir()  # As a kill during a later save leaves it.
    Path("parts/checkpoints/checkpoint-5/trainer_state.json").write_text('{"global_st')

    resumed = kt_moe("train", "--resume", "parts")
    assert resumed.line("resuming").startswith("after step 3")
    assert losses(resumed) == losses(whole)
    torch.testing.assert_close(adapter("parts"), adapter("whole"), rtol=0, atol=0)


def test_a_run_is_never_overwritten_or_resumed_on_other_terms(train, kt_moe, sums):
    assert train("--steps", 2).line("adapter") == "output/run-1/adapter"
    first = adapter("output/run-1")
    assert train("--steps", 1, "--eval-fraction", 0).line("adapter") == "output/run-2/adapter"
    assert "--resume output/run-1" in train("--output", "output/run-1").cause
    assert "--rank cannot change" in kt_moe("train", "--resume", "output/run-1", "--rank", 4).cause
    finished = kt_moe("train", "--resume", "output/run-1")
    assert (finished.status, "tokens/s" in finished.out) == (0, False)
    torch.testing.assert_close(adapter("output/run-1"), first, rtol=0, atol=0)
    assert "4/4" in kt_moe("train", "--resume", "output/run-1", "--steps", 4).err
    assert "beyond the 3 steps" in kt_moe("train", "--resume", "output/run-1", "--steps", 3).cause
    sums.write_text(sums.read_text().replace("it is", "it was"))
    assert "has changed" in kt_moe("train", "--resume", "output/run-1").cause


@pytest.mark.parametrize("skip", [False, True])
def test_skip_lora_trains_everything_but_the_experts(train, skip):
    assert train("--steps", 2, "--pools", 2, "--output", "run", *["--skip-lora"] * skip).status == 0
    moved = {("experts" in name, bool(tensor.any())) for name, tensor in adapter("run").items() if "lora_B" in name}
    assert moved == {(False, True), (True, not skip)}


def test_bfloat16_dense_layers_train_too(train):
    outcome = train("--steps", 4, "--dtype", "bfloat16", "--schedule", "constant")
    before, after = losses(outcome)
    assert outcome.line("dense layers").startswith("bfloat16")
    assert after < before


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


def test_resident_experts_are_chosen_and_the_run_learns_alike_with_the_cpu_standing_in(train, monkeypatch):
    chosen, choose = [], kt_kernel.choose_gpu_experts
    expected = losses(train())
    monkeypatch.setattr(_train, "_open", lambda options: _train.open_run(vars(options)))
    monkeypatch.setattr(kt_kernel, "choose_gpu_experts", lambda model: chosen.extend(choose(model).values()))
    found = losses(train("--gpu-experts", 2))
    assert [len(ids) for ids in chosen] == [2, 2]
    assert found == pytest.approx(expected, rel=0.01)


@needs_cuda
@pytest.mark.parametrize("gpu_experts", [0, 2])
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
    ],
)
def test_bad_input_gives_one_line_with_the_cause(train, options, cause):
    assert cause in train(*options).cause
