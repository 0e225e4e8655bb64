"""`kt-moe train --adapter`."""

import shutil
from pathlib import Path

import pytest
import torch
from cli_support import PAIRS, SUMS, assert_same_adapter, loss_table, losses, stock_log_probs, stock_loss, write_lines
from peft import PeftModel
from tiny_models import write_tiny_checkpoint
from transformers import AutoModelForCausalLM

from kt_kernel.cli import main
from kt_kernel.train._base_files import BaseFiles

QUICK = ("--learning-rate", 0.01, "--dtype", "float32", "--threads", 1)
CONSTANT = ("--schedule", "constant", "--warmup", 0)


@pytest.fixture(scope="module")
def first(tmp_path_factory, cli_checkpoint):
    folder, threads = tmp_path_factory.mktemp("first"), torch.get_num_threads()
    options = "--model", cli_checkpoint, "--data", write_lines(folder / "sums.jsonl", SUMS), "--rank", 3, "--steps", 3
    assert main(["train", *map(str, (*options, *QUICK, "--eval-fraction", 0, "--output", folder / "run"))]) == 0
    torch.set_num_threads(threads)
    return folder / "run"


@pytest.fixture
def stock(cli_checkpoint):
    def load(run):
        base = AutoModelForCausalLM.from_pretrained(cli_checkpoint, experts_implementation="eager")
        return PeftModel.from_pretrained(base, Path(run, "adapter"))

    return load


@pytest.mark.slow
def test_dpo_measures_its_margin_from_the_adapter(kt_moe, first, write, stock):
    data = "--data", write(PAIRS[2:]), "--eval-data", write(PAIRS[:2], "test.jsonl")
    outcome = kt_moe("train", "--adapter", first, "--dpo", *data, "--steps", 2, *QUICK, "--output", "run")
    assert losses(outcome)[0] == 0.6931
    assert float(loss_table("run")[1]["margin"]) == pytest.approx(0, abs=1e-3)

    def lead(model):
        sides = (
            stock_log_probs(model, one["prompt"], one[side]) for one in PAIRS[:2] for side in ("chosen", "rejected")
        )
        return sum(sign * each.sum().item() for sign, each in zip((1, -1, 1, -1), sides, strict=True)) / 2

    assert float(outcome.line("margin").split()[2]) == pytest.approx(
        0.1 * (lead(stock("run")) - lead(stock(first))), 0.02
    )


@pytest.mark.slow
def test_a_run_starts_where_the_adapter_is(kt_moe, first, sums, write, stock):
    shutil.copytree(first / "adapter", "alone")
    data = "--data", sums, "--eval-data", write(SUMS[:3])
    before, after = losses(kt_moe("train", "--adapter", "alone", *data, "--steps", 2, *QUICK, "--rank", 3))
    assert before == pytest.approx(stock_loss(stock(first), SUMS[:3]), rel=0.005)
    assert after < before


@pytest.mark.slow
def test_a_resumed_run_keeps_its_reference_and_notices_a_changed_adapter(kt_moe, first, write):
    shutil.copytree(first, "first")
    options = "--adapter", "first", "--dpo", "--data", write(PAIRS), "--dropout", 0.1, "--eval-fraction", 0
    for steps, name in ((3, "whole"), (2, "parts")):
        assert kt_moe("train", *options, *QUICK, *CONSTANT, "--steps", steps, "--output", name).status == 0
    assert kt_moe("train", "--resume", "parts", "--steps", 3).status == 0
    assert_same_adapter("parts", "whole")
    shutil.copy("whole/adapter/adapter_model.safetensors", "first/adapter")
    assert "adapter_model.safetensors has changed since parts began" in kt_moe("train", "--resume", "parts").cause
    shutil.rmtree("first")
    assert "has gone since parts began" in kt_moe("train", "--resume", "parts").cause


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--rank", 4), "--rank contradicts --adapter"),
        (("--target-modules", "q_proj"), "--target-modules contradicts --adapter"),
        (("--rslora",), "--rslora contradicts --adapter"),
        (("--method", "full"), "--adapter needs --method lora"),
        (("--adapter", "absent"), "has no adapter_config.json"),
    ],
)
def test_options_that_contradict_the_adapter_are_refused(kt_moe, first, sums, options, cause):
    assert cause in kt_moe("train", "--adapter", first, "--data", sums, *options).cause


@pytest.mark.slow
def test_another_base_is_refused_and_a_copy_of_the_same_is_not(kt_moe, first, sums, cli_checkpoint, tmp_path):
    other, options = write_tiny_checkpoint(tmp_path / "other", seed=1), ("--data", sums, "--steps", 1, *QUICK)
    for adapter in (first, shutil.copytree(first / "adapter", "alone")):
        assert "is another model" in kt_moe("train", "--adapter", adapter, "--model", other, *options).cause
    assert kt_moe("train", "--adapter", first, "--model", shutil.copytree(cli_checkpoint, "copy"), *options).status == 0


@pytest.mark.slow
def test_neither_a_dry_run_nor_a_resume_gets_past_another_base(kt_moe, first, sums, tmp_path, monkeypatch):
    """A large base is still being read when run.json is written, so the refusal leaves a run to resume."""
    other = write_tiny_checkpoint(tmp_path / "other", seed=1)
    start = "train", "--adapter", first, "--model", other, "--data", sums, "--steps", 1, *QUICK
    monkeypatch.setattr(BaseFiles, "are_read", lambda _: False)
    for command in ((*start, "--dry-run"), (*start, "--output", "run"), ("train", "--resume", "run")):
        assert "is another model" in kt_moe(*command).cause
