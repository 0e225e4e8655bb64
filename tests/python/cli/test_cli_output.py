"""What the commands write where there is no terminal."""

import os
import shutil
import subprocess
import sys
from itertools import count

import pytest
from cli_support import SUMS, chats, write_lines
from mock_hub import hub_for_this_process
from tiny_models import write_tiny_checkpoint
from transformers import GenerationConfig

ASK = "--prompt", "Who?", "--max-tokens", 2, "--threads", 1


def test_long_preparation_shows_no_bars(train_on, tmp_path, monkeypatch):
    monkeypatch.setattr("tqdm.std.time", count(step=10).__next__)  # Some bars appear only after seconds.
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    write_lines(tmp_path / "set/train.jsonl", chats(SUMS))
    outcome = train_on("--dataset", "set", "--steps", 1)
    assert (outcome.status, outcome.err) == (0, "")


@pytest.mark.slow
def test_a_model_on_the_hub_is_tuned_and_answers_in_plain_lines_of_our_own(tmp_path):
    model = write_tiny_checkpoint(tmp_path / "model")
    # transformers would remark on both settings.
    GenerationConfig(max_length=100, temperature=0.5).to_json_file(model / "generation_config.json")
    (tmp_path / "set").mkdir()
    write_lines(tmp_path / "set/train.jsonl", chats(SUMS))
    with hub_for_this_process(tmp_path / "home") as hub:
        hub.push("someone/tiny", model)

        def errors(*arguments):
            command = [sys.executable, "-m", "kt_kernel.cli", *map(str, arguments)]
            environment = os.environ | hub.environment
            return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True).stderr

        assert errors("train", "--model", "someone/tiny", "--dataset", "set", "--steps", 1, "--output", "run") == b""
        shutil.rmtree(hub.cache)
        assert errors("chat", "run", *ASK) == b"[cut off after 2 tokens]\n"
        assert errors("merge", "run") == b""
