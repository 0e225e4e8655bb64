"""`kt-moe train` on a model that is read from its files in every step."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from cli_support import assert_same_adapter, peak_of, slow
from llama_cpp_tools import GRANITE
from test_streaming_weights import MISHAPS
from tiny_models import write_tiny_checkpoint

from kt_kernel.train import _base_files
from kt_kernel.train._checkpoints import Saver
from kt_kernel.weights._cache import WeightCache

OPTIONS = "--steps", 3, "--save-steps", 1, "--eval-fraction", 0, "--accumulation", 1


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("five"), num_hidden_layers=5)


@pytest.fixture
def base(original, tmp_path):
    return shutil.copytree(original, tmp_path / "base")


@pytest.fixture
def stream(monkeypatch):
    """From then on no layer stays, and the base counts as too large to be identified before the first step."""
    new_shelf = WeightCache.new_shelf

    def stream():
        monkeypatch.setattr(WeightCache, "new_shelf", lambda cache, budget: cache.limit(0) or new_shelf(cache, budget))
        monkeypatch.setattr(_base_files, "_QUICK_BYTES", 0)

    return stream


@pytest.mark.parametrize("mishap", ["cut", *slow(*sorted(MISHAPS.keys() - {"cut"}))])
def test_a_base_that_fails_ends_the_run_and_the_last_checkpoint_resumes(
    mishap, train, kt_moe, original, base, stream, monkeypatch
):
    assert train("--model", base, *OPTIONS, "--output", "whole").status == 0
    stream()
    publish, file = Saver._publish, base / "model.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(Saver, "_publish", lambda *arguments: (publish(*arguments), MISHAPS[mishap](file, patch)))
        assert str(file) in train("--model", base, *OPTIONS, "--output", "broken").cause
    assert os.listdir("broken/checkpoints") == ["checkpoint-1"] and not os.path.exists("broken/adapter")
    shutil.copy(original / file.name, file)
    assert "after step 1" in kt_moe("train", "--resume", "broken").line("resuming")
    assert_same_adapter("broken", "whole")


@pytest.mark.slow
def test_a_large_base_is_identified_before_the_first_update(train, kt_moe, base, stream, tmp_path):
    assert train("--model", base, *OPTIONS, "--output", "whole").status == 0
    stream()
    assert train("--model", base, *OPTIONS, "--output", "streamed").status == 0
    whole, streamed = (json.loads((tmp_path / run / "run.json").read_text()) for run in ("whole", "streamed"))
    assert streamed["model_files"] == whole["model_files"] and "model.safetensors" in whole["model_files"]
    MISHAPS["overwritten"](file := base / "model.safetensors", None)
    before = sorted(os.listdir("streamed/checkpoints"))
    assert f"{file} has changed since" in kt_moe("train", "--resume", "streamed", "--steps", 5).cause
    assert sorted(os.listdir("streamed/checkpoints")) == before


STREAMING = """
import sys
from kt_kernel.cli import main
from kt_kernel.weights._cache import weight_cache
from kt_kernel.weights._residence import Lane

weight_cache.limit(0)
lend, lent = Lane.lend_slot, []
Lane.lend_slot = lambda *arguments: lent.append(1) or lend(*arguments)
sys.exit(main(sys.argv[1:]) or len(lent) < 10)
"""


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], ["--expert-parallel"]], ids=["data parallel", "expert parallel"])
def test_two_ranks_stream_with_the_same_bits_and_write_no_copy(layout, base, sums, tmp_path):
    (tmp_path / "streaming.py").write_text(STREAMING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["train", "--model", base, "--data", sums, *OPTIONS, *layout]
    for name, program in {"streamed": ["streaming.py"], "whole": ["-m", "kt_kernel.cli"]}.items():
        command = map(str, [*launcher, "--nproc-per-node=2", *program, *options, "--output", name])
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / f"{name}-cache")}
        done = subprocess.run([*command], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert not list(tmp_path.glob("streamed-cache/**/*.packed"))
    assert_same_adapter(tmp_path / "streamed", tmp_path / "whole")


@pytest.mark.slow
def test_real_granite_learns_the_same_in_less_memory_than_its_weights_take(sums, tmp_path):
    options = "train", "--model", GRANITE, "--data", sums, "--steps", 2, "--accumulation", 1, "--eval-fraction", 0
    assert peak_of(*options, "--memory", 2, "--output", tmp_path / "streamed") < 2e9
    assert peak_of(*options, "--output", tmp_path / "resident") > 2.6e9
    assert_same_adapter(tmp_path / "streamed", tmp_path / "resident")
