"""Evaluation during a run, the step that is saved, the schedule and the model card."""

import json
import math
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml
from cli_support import COMMAND, SUMS, adapter, assert_same_adapter, loss_table, losses, slow, stock_loss, write_lines
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kt_kernel.cli import main
from kt_kernel.train._checkpoints import Saver

# The held-out answers begin like those that are learned and end otherwise, so their loss falls and then rises.
LEARNED = [{"prompt": f"{n}:", "completion": "aaaab"} for n in range(4)]
HELD_OUT = [{"prompt": f"{n}:", "completion": "aaxyz"} for n in range(2)]
STEPS = 8


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory, cli_checkpoint):
    folder = tmp_path_factory.mktemp("overfitting")
    data = "--data", write_lines(folder / "a.jsonl", LEARNED), "--eval-data", write_lines(folder / "b.jsonl", HELD_OUT)
    options = f"--steps {STEPS} --eval-steps 1 --schedule constant --learning-rate 0.01 --dtype float32 --threads 1"
    return ["train", "--model", str(cli_checkpoint), *map(str, data), *options.split()]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, overfitting):
    folder, threads = tmp_path_factory.mktemp("whole"), torch.get_num_threads()
    assert main([*overfitting, "--dropout", "0.1", "--output", str(folder)]) == 0
    torch.set_num_threads(threads)
    return folder


def held_out_losses(folder):
    return {int(row["step"]): float(row["held_out_loss"]) for row in loss_table(folder)[1:] if row["held_out_loss"]}


def best_step(folder):
    found = held_out_losses(folder)
    best = min(found, key=found.get)
    assert found[max(found)] > found[best] + 0.03, f"the run has not overfitted: {found}"
    return best


def saved_steps(folder):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder, "checkpoints").iterdir())


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


@contextmanager
def killed_at_save(step, is_saved):
    publish = Saver._publish

    def dying(self, name, *arguments):
        if name != f"checkpoint-{step}" or is_saved:
            publish(self, name, *arguments)
        if name == f"checkpoint-{step}":
            raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Saver, "_publish", dying)
        yield


def test_the_saved_adapter_has_the_lowest_held_out_loss(whole, cli_checkpoint):
    found, best = held_out_losses(whole), best_step(whole)
    assert list(found) == list(range(1, STEPS + 1))
    model = PeftModel.from_pretrained(stock(cli_checkpoint), whole / "adapter")
    assert stock_loss(model, HELD_OUT) == pytest.approx(found[best], abs=0.005)
    assert saved_steps(whole) == [best, STEPS]


@pytest.mark.slow
@pytest.mark.parametrize("is_saved", [True, *slow(False)])
def test_a_run_that_is_killed_at_its_best_step_ends_on_the_same_one(kt_moe, overfitting, whole, is_saved):
    with killed_at_save(best := best_step(whole), is_saved):
        kt_moe(*overfitting, "--dropout", 0.1, "--output", "run")
    assert kt_moe("train", "--resume", "run").line("best step").startswith(f"{best} of {STEPS}")
    assert_same_adapter("run", whole)
    assert loss_table("run") == loss_table(whole)


@pytest.mark.slow
def test_evaluating_does_not_change_what_is_learned(kt_moe, overfitting, whole):
    at = overfitting.index("--eval-data")
    options = [word for word in overfitting[:at] + overfitting[at + 2 :] if word != "--eval-steps"]
    options.remove("1")
    outcome = kt_moe(*options, "--dropout", 0.1, "--eval-fraction", 0, "--output", "run")
    assert ("evaluated" in outcome.out, saved_steps("run")) == (False, [STEPS])
    last = load_file(whole / f"checkpoints/checkpoint-{STEPS}/adapter_model.safetensors")
    torch.testing.assert_close(adapter("run"), last, rtol=0, atol=0)


@pytest.mark.slow
def test_patience_ends_a_run_until_it_is_raised(kt_moe, overfitting, whole):
    first = kt_moe(*overfitting, "--dropout", 0.1, "--patience", 2, "--output", "run")
    for outcome in (first, kt_moe("train", "--resume", "run")):
        assert outcome.line("ended early").startswith(f"after step {best_step(whole) + 2} of {STEPS}")
        assert_same_adapter("run", whole)
    assert "ended early" not in kt_moe("train", "--resume", "run", "--patience", STEPS).out
    assert loss_table("run") == loss_table(whole)


@pytest.mark.slow
def test_a_lost_best_checkpoint_is_reported_and_the_best_of_the_rest_is_saved(kt_moe, whole):
    shutil.copytree(whole, "run", ignore=shutil.ignore_patterns("adapter", f"checkpoint-{best_step(whole)}"))
    outcome = kt_moe("train", "--resume", "run")
    assert f"step {best_step(whole)} had a held-out loss" in outcome.out
    assert losses(outcome)[1] == pytest.approx(held_out_losses(whole)[STEPS], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "experts", "experts+lora"])
def test_a_run_that_trains_weights_saves_its_best_step_and_keeps_two_checkpoints(kt_moe, overfitting, method):
    rate = {"full": 0.02, "experts": 1.5, "experts+lora": 0.04}[method]
    with killed_at_save(STEPS - 1, is_saved=True):
        kt_moe(*overfitting, "--method", method, "--learning-rate", rate, "--save-steps", 1, "--output", "run")
    assert kt_moe("train", "--resume", "run").status == 0
    assert saved_steps("run") == [best := best_step("run"), STEPS]
    assert stock_loss(stock("run/model"), HELD_OUT) == pytest.approx(held_out_losses("run")[best], abs=0.01)


@pytest.mark.slow
def test_two_ranks_stop_together_and_save_the_best_step(kt_moe, overfitting, cli_checkpoint):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = [*overfitting[1:], "--batch-size", "2", "--patience", "3", "--expert-parallel", "--output", "run"]
    assert "ended early" in subprocess.check_output(
        [*launcher, "--nproc-per-node=2", *COMMAND[1:], *options], text=True
    )
    model = PeftModel.from_pretrained(stock(cli_checkpoint), "run/adapter")
    assert stock_loss(model, HELD_OUT) == pytest.approx(held_out_losses("run")[best_step("run")], abs=0.005)


@pytest.mark.slow
def test_a_result_that_is_no_better_than_the_base_is_saved_with_a_warning(kt_moe, overfitting, write):
    other = write([{"prompt": "0:", "completion": "zyxwvutsrqponmlkjihg"}])
    at = overfitting.index("--eval-data")
    outcome = kt_moe(*overfitting[: at + 1], other, *overfitting[at + 2 :], "--eval-steps", STEPS, "--output", "run")
    assert "no better than the base model" in outcome.line("warning")
    assert any(tensor.any() for name, tensor in adapter("run").items() if "lora_B" in name)


@pytest.mark.slow
def test_by_default_evaluations_see_under_an_eighth_as_many_tokens_as_training(train):
    assert train("--steps", 20, "--batch-size", 8, "--output", "run").status == 0
    held_out_tokens = 2 * max(len(one["prompt"] + one["completion"]) + 1 for one in SUMS)
    first, last = held_out_losses("run")
    assert last == 20
    assert int(loss_table("run")[first]["tokens"]) > 8 * held_out_tokens


@pytest.mark.parametrize("option", ["--eval-steps", "--patience"])
def test_the_options_are_refused_where_nothing_is_evaluated(train, kt_moe, option):
    assert f"{option} needs held-out data" in train(option, 2, "--eval-fraction", 0).cause
    stored = Path(__file__).with_name("run-version-1")
    assert "whose result is its last step" in kt_moe("train", "--resume", stored, option, 2).cause


@pytest.mark.slow
def test_no_step_has_a_rate_of_zero_even_in_a_run_that_is_made_longer(train, kt_moe):
    assert train("--steps", 3, "--warmup", 0.5, "--eval-fraction", 0, "--output", "run").status == 0
    assert kt_moe("train", "--resume", "run", "--steps", 4).status == 0
    expected = [0.005, 0.01, 0.005, 0.005 * (1 + math.cos(2 / 3 * math.pi))]
    assert [float(row["learning_rate"]) for row in loss_table("run")] == pytest.approx(expected)


def test_the_card_has_the_scores_and_the_settings_but_no_folder(whole, cli_checkpoint):
    card, best = ModelCard.load(whole / "adapter/README.md"), best_step(whole)
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    assert f"after step {best} of {STEPS}" in card.text
    assert f"| {held_out_losses(whole)[best]:.4f} |" in card.text
    settings = yaml.safe_load(card.text.partition("```yaml")[2].partition("```")[0])
    assert settings.items() >= {"model": cli_checkpoint.name, "data": ["a.jsonl"], "dropout": 0.1}.items()
    assert str(whole.parent) not in card.content


@pytest.mark.slow
def test_a_files_name_stays_text_in_the_card(train_on, write):
    name = "a\n```\n<script>: [b](c)\n---\n.jsonl"
    assert train_on("--data", write(SUMS, name), "--steps", 1, "--output", "run").status == 0
    lines = Path("run/adapter/README.md").read_text().splitlines()
    assert [line for line in lines if "script" in line] == [f"data: {json.dumps([name])}"]
    assert (lines.count("---"), lines.count("```")) == (2, 2)
