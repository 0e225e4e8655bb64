"""The commands on a GGUF file."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from cli_support import SUMS, assert_same_adapter, chats, losses
from tiny_gguf import write_gguf
from transformers import GenerationConfig, GenerationMixin, TopKLogitsWarper, TopPLogitsWarper

from kt_kernel.base._printing import size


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


def test_the_files_sampling_settings_are_used_by_chat_and_kept_by_merge(kt_moe, write, monkeypatch):
    sampling = {"temp": 0.5, "top_k": 3, "top_p": 0.75}
    write_gguf("tiny.gguf", settings={f"general.sampling.{key}": value for key, value in sampling.items()})
    assert kt_moe("train", "--model", "tiny.gguf", "--data", write(SUMS), "--steps", 1, "--output", "run").status == 0
    assert kt_moe("merge", "run", "--output", "merged").status == 0
    kept = GenerationConfig.from_pretrained("merged")
    assert (kept.do_sample, kept.temperature, kept.top_k, kept.top_p) == (True, 0.5, 3, 0.75)

    generate, steps = GenerationMixin.generate, []

    def recording(model, **options):
        result = generate(model, **options, output_logits=True, output_scores=True)
        steps.append((result.logits[0], result.scores[0]))
        return result

    monkeypatch.setattr(GenerationMixin, "generate", recording)
    for model, options in (("tiny.gguf", ()), ("run", ()), ("merged", ()), ("run", ("--temperature", 2))):
        assert kt_moe("chat", model, "--prompt", "Who?", "--max-tokens", 1, *options).status == 0
        logits, scores = steps.pop()
        wanted = TopPLogitsWarper(0.75)(None, TopKLogitsWarper(3)(None, logits / (2 if options else 0.5)))
        assert torch.equal(scores, wanted)
