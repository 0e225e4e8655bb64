"""The commands on a GGUF file."""

import json
import shutil
from pathlib import Path

import pytest
from cli_support import SUMS, assert_same_adapter, chats, losses
from tiny_gguf import write_gguf

from kt_kernel.cli._report import size


@pytest.fixture
def model(tmp_path):
    write_gguf(tmp_path / "tiny.gguf")
    return tmp_path / "tiny.gguf"


@pytest.mark.slow
def test_train_learns_from_a_gguf_file_and_resumes_only_on_the_same_one(kt_moe, write, model):
    options = "--data", write(chats(SUMS)), "--rank", 3, "--learning-rate", 0.01, "--threads", 1, "--dtype", "float32"
    train = "train", "--model", "tiny.gguf", *options, "--steps", 6, "--save-steps", 3
    before, after = losses(kt_moe(*train, "--output", "whole"))
    assert after < 0.9 * before
    assert json.loads(Path("whole/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(model)
    for copy in ("resumed", "changed"):
        shutil.copytree("whole", copy, ignore=shutil.ignore_patterns("adapter", "checkpoint-6"))
    assert kt_moe("train", "--resume", "resumed").status == 0
    assert_same_adapter("resumed", "whole")
    write_gguf(model, 2 * [3 * ["Q8_0"]])
    assert "tiny.gguf has changed" in kt_moe("train", "--resume", "changed").cause


def test_inspect_gives_the_size_of_the_files_own_types(kt_moe, tmp_path):
    write_gguf(tmp_path / "tiny.gguf", 2 * [("Q4_K", "Q4_K", "Q6_K")])
    outcome = kt_moe("inspect", "tiny.gguf")
    assert outcome.line("expert types") == "4 in Q4_K, 2 in Q6_K"
    assert outcome.line("auto").startswith(size(2 * 3 * 256 * 512 * (2 * 4.625 + 6.5625) / 8))


def test_what_is_no_whole_gguf_file_is_named(kt_moe, model, write, tmp_path):
    assert "there is no file other.gguf" in kt_moe("inspect", "other.gguf").cause
    assert f"such as {model}" in kt_moe("inspect", tmp_path).cause
    assert "notes.txt is not a GGUF file" in kt_moe("inspect", write("hello", "notes.txt")).cause
    model.write_bytes(model.read_bytes()[:-100])
    for command in (["inspect", model], ["train", "--model", model, "--data", write(SUMS)]):
        assert "tiny.gguf is truncated or damaged: the tensor 'output.weight'" in kt_moe(*command).cause
