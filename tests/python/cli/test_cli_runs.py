"""Stopping, damage and resuming. These tests know the command only by its options and its folder."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest
import torch
from cli_support import DATED, EAST, SUMS, WEST, adapter, assert_same_adapter, chats, loss_table, losses, slow
from safetensors.torch import load_file, save_file
from tiny_models import write_tiny_checkpoint
from transformers import DefaultFlowCallback

import kt_kernel
from kt_kernel.cli import main

STORED = Path(__file__).parent / "run-version-1"
SHORT = ("--steps", 3, "--save-steps", 1, "--dropout", 0.1)


class Killed(BaseException):
    pass


def die(*_, **__):
    raise Killed


@contextmanager
def at_step(step, action):
    def begin(self, args, state, control, **_):
        if state.global_step + 1 == step:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DefaultFlowCallback, "on_step_begin", begin)
        yield


@pytest.fixture(scope="module")
def whole(tmp_path_factory, cli_checkpoint):
    """A finished run, with checkpoints 2 and 3."""
    folder = tmp_path_factory.mktemp("whole")
    (folder / "sums.json").write_text(json.dumps(SUMS))
    options = ("--model", cli_checkpoint, "--data", folder / "sums.json", "--rank", 3, "--dtype", "float32", *SHORT)
    assert main(["train", *map(str, options), "--output", str(folder / "run")]) == 0
    return folder / "run"


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def flip(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"/data/1") + 120 if b"/data/1" in data else len(data) * 2 // 3] ^= 1  # in a tensor, if it has any
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def empty(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("number", [signal.SIGINT, *slow(signal.SIGTERM, signal.SIGHUP)])
def test_an_interrupted_run_resumes_to_the_same_bits(train, kt_moe, number):
    options = ("--steps", 6, "--batch-size", 5, "--accumulation", 2, "--dropout", 0.1, "--gradient-checkpointing")
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    whole = train(*options, "--output", "whole")
    with at_step(3, lambda: signal.raise_signal(number)):
        stopped = train(*options, "--output", "parts")
    assert stopped.status == 130
    assert stopped.line("stopped").endswith("kt-moe train --resume parts")
    Path("parts/checkpoints/checkpoint-5").mkdir()
    Path("parts/checkpoints/checkpoint-5/trainer_state.json").write_text('{"global_st')

    resumed = kt_moe("train", "--resume", "parts")
    assert resumed.line("resuming").startswith("after step 3")
    assert losses(resumed) == losses(whole)
    assert_same_adapter("parts", "whole")
    assert loss_table("parts") == loss_table("whole")


def test_a_run_is_never_overwritten_or_resumed_on_other_terms(train, kt_moe, sums):
    assert train("--steps", 2).line("adapter") == "output/run-1/adapter"
    first = adapter("output/run-1")
    assert train("--steps", 1, "--eval-fraction", 0).line("adapter") == "output/run-2/adapter"
    assert "--resume output/run-1" in train("--output", "output/run-1").cause
    Path("loss.csv").touch()
    assert "loss.csv would be overwritten" in train("--output", ".").cause
    assert "--rank cannot change" in kt_moe("train", "--resume", "output/run-1", "--rank", 4).cause
    finished = kt_moe("train", "--resume", "output/run-1")
    assert (finished.status, "tokens/s" in finished.out) == (0, False)
    torch.testing.assert_close(adapter("output/run-1"), first, rtol=0, atol=0)
    assert kt_moe("train", "--resume", "output/run-1", "--steps", 4).line("step").startswith("4 of 4")
    assert "beyond the 3 steps" in kt_moe("train", "--resume", "output/run-1", "--steps", 3).cause
    sums.write_text(sums.read_text().replace("it is", "it was"))
    assert "has changed" in kt_moe("train", "--resume", "output/run-1").cause


@pytest.mark.slow
def test_a_run_resumes_on_another_date(train_on, kt_moe, write, zone):
    options = ("--data", write(chats(SUMS)), "--chat-template", write(DATED, "dated.jinja"), *SHORT)
    zone(WEST)
    assert train_on(*options, "--output", "whole").status == 0
    with at_step(3, die), pytest.raises(Killed):
        train_on(*options, "--output", "parts")
    zone(EAST)
    assert kt_moe("train", "--resume", "parts").line("resuming").startswith("after step 2")
    assert_same_adapter("parts", "whole")


@pytest.fixture
def stored(tmp_path, cli_checkpoint):
    """Stopped after 2 of 3 steps, with a template that prints the date, and records that are now read otherwise."""
    folder = shutil.copytree(STORED, tmp_path / "stored")
    state = folder / "run.json"
    state.write_text(state.read_text().replace("MODEL", str(cli_checkpoint)).replace("FOLDER", str(folder)))
    os.utime(state, (evening := datetime(2026, 12, 26, 23).timestamp(), evening))  # It began a zone further east.
    return folder


def test_a_run_of_version_1_resumes_and_can_be_resumed_again(kt_moe, stored):
    outcome = kt_moe("train", "--resume", stored)
    assert outcome.line("resuming").startswith("after step 2")
    before = load_file(STORED / "checkpoints" / "checkpoint-2" / "adapter_model.safetensors")
    unbroken = load_file(STORED / "unbroken.safetensors")
    step = torch.cat([(unbroken[name] - before[name]).flatten() for name in before])
    error = torch.cat([(unbroken[name] - tensor).flatten() for name, tensor in adapter(stored).items()])
    assert error.norm() < 0.03 * step.norm()
    assert kt_moe("train", "--resume", stored, "--steps", 4).line("resuming").startswith("after step 3")


@pytest.mark.slow
def test_a_run_of_version_1_that_has_lost_its_files_dates_asks_for_its_day(kt_moe, stored):
    os.utime(stored / "run.json", (0, 0))
    assert "--date YYYY-MM-DD" in kt_moe("train", "--resume", stored).cause
    assert kt_moe("train", "--resume", stored, "--date", "2026-12-27").status == 0


def test_a_run_of_version_1_is_refused_on_another_base(kt_moe, stored, cli_checkpoint, tmp_path):
    other, state = write_tiny_checkpoint(tmp_path / "other", seed=1), stored / "run.json"
    state.write_text(state.read_text().replace(str(cli_checkpoint), str(other)))
    assert "the base model has changed" in kt_moe("train", "--resume", stored, "--date", "2026-12-27").cause


@pytest.mark.parametrize(
    ("name", "damage"),
    [("optimizer.pt", flip), *slow(("adapter_model.safetensors", flip), ("scheduler.pt", os.remove))],
)
def test_damage_to_a_checkpoint_of_version_1_is_found(kt_moe, stored, name, damage):
    damage(stored / "checkpoints" / "checkpoint-2" / name)
    outcome = kt_moe("train", "--resume", stored)
    assert f"checkpoint-2/{name} is" in outcome.line("warning")
    assert outcome.line("resuming").startswith("from the start")


FILES = ["optimizer.pt", "scheduler.pt", "adapter_model.safetensors", "rng_state.pth", "trainer_state.json"]
FILES += ["adapter_config.json", "kt_moe.json", "checksums.json"]
QUICK = list(zip(FILES, (os.remove, empty, flip, cut), strict=False))
DAMAGES = [(name, damage) for name in FILES for damage in (os.remove, empty, flip, cut)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "damage"), [*QUICK, *slow(*(case for case in DAMAGES if case not in QUICK))])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(kt_moe, whole, name, damage):
    shutil.copytree(whole, "run", ignore=shutil.ignore_patterns("adapter"))
    damage(Path("run/checkpoints/checkpoint-3", name))
    outcome = kt_moe("train", "--resume", "run")
    assert f"checkpoint-3/{name} is" in outcome.line("warning")
    assert outcome.line("resuming").startswith("after step 2")
    assert_same_adapter("run", whole)
    assert (names("run/checkpoints"), names("run/damaged")) == (["checkpoint-2", "checkpoint-3"], ["checkpoint-3"])


@pytest.mark.slow
def test_a_checksum_that_has_become_another_is_named_with_its_file(kt_moe, whole):
    shutil.copytree(whole, "run", ignore=shutil.ignore_patterns("adapter"))
    listed = Path("run/checkpoints/checkpoint-3/checksums.json")
    digest = json.loads(listed.read_text())["xxh3_128"]["scheduler.pt"]
    listed.write_text(listed.read_text().replace(digest, digest[::-1]))
    assert f"scheduler.pt is damaged, or else {listed} is" in kt_moe("train", "--resume", "run").line("warning")
    assert_same_adapter("run", whole)


def test_a_damaged_adapter_is_named_on_loading_and_a_resume_mends_it(kt_moe, whole, cli_checkpoint):
    shutil.copytree(whole, "run")
    flip(Path("run/adapter/adapter_model.safetensors"))
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors is damaged"):
        kt_kernel.load_adapter(kt_kernel.from_pretrained(cli_checkpoint), "run/adapter")
    assert kt_moe("train", "--resume", "run").status == 0
    assert_same_adapter("run", whole)


@pytest.mark.slow
def test_after_a_kill_before_the_first_step_the_same_command_works_and_resume_says_so(train, kt_moe, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("transformers.Trainer.get_train_dataloader", die)
        train("--steps", 1, "--output", "run")
    assert "give its command again" in kt_moe("train", "--resume", "run").cause
    assert train("--steps", 1, "--output", "run").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("output", [("--output", "run"), ()])
def test_a_run_that_starts_while_another_loads_is_refused_or_gets_its_own_folder(train, monkeypatch, output):
    second, load = [], kt_kernel.from_pretrained

    def start_another(*arguments, **options):
        monkeypatch.setattr(kt_kernel, "from_pretrained", load)
        second.append(train("--steps", 1, "--rank", 2, *output))
        return load(*arguments, **options)

    monkeypatch.setattr(kt_kernel, "from_pretrained", start_another)
    first = train("--steps", 1, *output)
    assert first.status == 0
    if output:
        assert "run is in use" in second[0].cause
    else:
        assert [run.line("adapter") for run in (first, *second)] == [f"output/run-{n}/adapter" for n in (1, 2)]


def test_a_run_cannot_be_resumed_while_it_runs(train, kt_moe):
    second = []
    with at_step(2, lambda: second.append(kt_moe("train", "--resume", "run", "--steps", 1))):
        assert train("--steps", 2, "--output", "run").status == 0
    assert "run is in use" in second[0].cause


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["save", "rotation"])
def test_a_kill_during_a_save_or_a_rotation_leaves_whole_checkpoints_only(train, kt_moe, monkeypatch, moment):
    remove = shutil.rmtree

    def remove_half(folder, *arguments, **options):
        for path in Path(folder).parent.glob("**/checkpoint-1/optimizer.pt"):
            if Path(folder) in path.parents:
                path.unlink()
                die()
        remove(folder, *arguments, **options)

    fault = ("torch.save", die) if moment == "save" else ("shutil.rmtree", remove_half)
    with monkeypatch.context() as patch, at_step(3, lambda: patch.setattr(*fault)), pytest.raises(Killed):
        train(*SHORT, "--output", "run")
    left = sorted(Path("run/checkpoints").glob("checkpoint-*"))
    assert [names(folder) for folder in left] == [names(left[0])] * 2
    Path("run/.partial-x").mkdir()
    Path("run/checkpoints/.unfinished-checkpoint-1.lock").touch()
    assert kt_moe("train", "--resume", "run").status == 0
    assert names("run/checkpoints") == ["checkpoint-2", "checkpoint-3"]
    assert not list(Path("run").rglob(".*"))


def nudge_a_weight(folder):
    path = sorted(folder.glob("*.safetensors"))[-1]
    tensors = load_file(path)
    next(iter(tensors.values())).view(-1)[-1] += 1
    save_file(tensors, path, {"format": "pt"})
    return path


def change_the_config(folder):
    (path := folder / "config.json").write_text(path.read_text().replace("1e-06", "1e-05"))
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shards", "change"), [("40kB", nudge_a_weight), *slow(("1GB", nudge_a_weight), ("1GB", change_the_config))]
)
def test_a_changed_base_is_refused_and_a_copy_of_the_same_is_not(train, kt_moe, tmp_path, shards, change):
    folder = write_tiny_checkpoint(tmp_path / "model", max_shard_size=shards)
    assert train("--model", folder, "--steps", 1, "--output", "run").status == 0
    changed = change(folder)
    assert f"{changed} has changed" in kt_moe("train", "--resume", "run", "--steps", 2).cause
    shutil.rmtree(folder)
    write_tiny_checkpoint(folder, max_shard_size=shards)
    assert kt_moe("train", "--resume", "run", "--steps", 2).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--eval-fraction", 0), *slow(((),), (("--dtype", "bfloat16"),))])
def test_a_last_step_that_breaks_the_model_leaves_no_adapter(train, kt_moe, options):
    assert (
        "not finite" in train("--steps", 1, "--warmup", 0, "--learning-rate", 1e30, "--output", "run", *options).cause
    )
    assert "not finite" in kt_moe("train", "--resume", "run").cause
    assert not list(Path("run").rglob("*.safetensors"))


@contextmanager
def files_up_to(size):
    """The system then fails a write as it does on a full disk, with another code."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimizer.pt", "adapter_model.safetensors"])
def test_a_failed_save_names_the_file_the_cause_and_the_way_on(kt_moe, whole, name):
    shutil.copytree(whole, "my run", ignore=shutil.ignore_patterns("adapter", "checkpoint-3"))
    with files_up_to(Path("my run/checkpoints/checkpoint-2", name).stat().st_size - 100) as fill, at_step(3, fill):
        cause = kt_moe("train", "--resume", "my run").cause
    assert f"checkpoint-3/{name} could not be written: File too large" in cause
    assert cause.endswith("kt-moe train --resume 'my run'")
    assert names("my run/checkpoints") == ["checkpoint-2"]
    assert kt_moe("train", "--resume", "my run").status == 0
    assert_same_adapter("my run", whole)


@pytest.mark.parametrize(("size", "place"), [(100, "a file in run"), (20_000, "adapter/adapter_model.safetensors")])
def test_other_failed_writes_are_explained_too(kt_moe, whole, size, place):
    shutil.copytree(whole, "run")
    with files_up_to(size) as fill:
        fill()
        cause = kt_moe("train", "--resume", "run").cause
    assert f"{place} could not be written: File too large" in cause
    assert cause.endswith("--resume run")
    assert_same_adapter("run", whole)
