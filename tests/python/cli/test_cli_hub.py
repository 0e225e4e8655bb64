"""The commands on models that are named on the Hub."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cli_support import assert_same_adapter
from mock_hub import TOKEN, hub_for_this_process
from safetensors.torch import load_file
from tiny_gguf import write_gguf
from tiny_models import write_tiny_checkpoint

NAME = "someone/tiny"


@pytest.fixture
def hub(kt_moe, tmp_path):
    with hub_for_this_process(tmp_path / "home") as hub:
        yield hub


def succeeds(outcome):
    assert outcome.status == 0, outcome.err
    return outcome


def write_repository(kind, seed=0):
    """Gives the model's path, and its name on the Hub."""
    folder = Path(f"{kind}-{seed}")
    if kind == "sharded":
        return write_tiny_checkpoint(folder, max_shard_size="100KB", seed=seed), NAME
    folder.mkdir()
    write_gguf(folder / "tiny.gguf", settings={"qwen3moe.attention.layer_norm_rms_epsilon": 10.0 ** -(6 - 5 * seed)})
    return folder / "tiny.gguf", f"{NAME}/tiny.gguf"


def weights(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "later"),
    [
        ("sharded", "offline"),
        pytest.param("sharded", "with an empty cache", marks=pytest.mark.slow),
        pytest.param("gguf", "offline", marks=pytest.mark.slow),
        pytest.param("gguf", "with an empty cache", marks=pytest.mark.slow),
    ],
)
def test_a_run_by_name_is_the_run_on_its_files_whatever_is_pushed_later(kt_moe, hub, sums, kind, later):
    path, name = write_repository(kind)
    commit = hub.push(NAME, f"{kind}-0")
    common = "--data", sums, "--rank", 2, "--threads", 1, "--schedule", "constant", "--warmup", 0
    succeeds(kt_moe("train", "--model", path, *common, "--steps", 2, "--output", "local"))
    succeeds(kt_moe("train", "--model", name, *common, "--steps", 1, "--output", "named"))
    assert json.loads(Path("named/run.json").read_text())["revision"] == commit

    write_repository(kind, seed=1)
    assert hub.push(NAME, f"{kind}-1") != commit
    succeeds(kt_moe("inspect", name))  # The cache's main is now the new commit.

    def by_name(*arguments):
        hub.go_offline() if later == "offline" else shutil.rmtree(hub.cache)
        return succeeds(kt_moe(*arguments))

    by_name("train", "--resume", "named", "--steps", 2)
    assert_same_adapter("named", "local")
    talk = "--prompt", "1 + 5 =", "--max-tokens", 6, "--temperature", 0
    assert by_name("chat", "named", *talk).out == succeeds(kt_moe("chat", "local", *talk)).out
    for command, ending in ((["merge"], "merged"), (["export", "--to", "vllm"], "vllm")):
        by_name(*command, "named")
        succeeds(kt_moe(*command, "local"))
        assert weights(f"local/adapter-{ending}")
        torch.testing.assert_close(*(weights(f"{run}/adapter-{ending}") for run in ("named", "local")), rtol=0, atol=0)
    for file in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert Path("named/adapter-merged", file).read_text() == Path("local/adapter-merged", file).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "gguf"])
def test_an_adapter_by_name_serves_every_command(kt_moe, hub, sums, kind):
    _, name = write_repository(kind)
    hub.push(NAME, f"{kind}-0")
    succeeds(kt_moe("train", "--model", name, "--data", sums, "--rank", 2, "--steps", 1, "--output", "run"))
    hub.push("someone/tuned", "run/adapter")
    shutil.rmtree(hub.cache)
    talk = "--prompt", "1 + 5 =", "--max-tokens", 6, "--temperature", 0
    for cut_off in ("online", "offline"):
        assert succeeds(kt_moe("chat", "someone/tuned", *talk)).out == succeeds(kt_moe("chat", "run", *talk)).out
        succeeds(kt_moe("chat", name, "--adapter", "someone/tuned", *talk))
        succeeds(kt_moe("merge", "someone/tuned", "--output", cut_off))
        succeeds(kt_moe("export", "someone/tuned", "--model", name, "--to", "gguf", "--output", f"{cut_off}.gguf"))
        hub.go_offline()
    assert sorted(os.listdir("online")) == sorted(os.listdir("offline"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("someone/gated", "someone/gated is gated"),
        ("someone/unknown", "the Hub shows no repository of that name"),
        ("someone/gguf", "such as someone/gguf/tiny.gguf"),
        ("someone/gguf/other.gguf", "someone/gguf has no other.gguf"),
        ("someone/dropped", "the request to the Hub failed"),
        ("someone/offline", "the cache lacks config.json of someone/offline, and in offline mode"),
    ],
)
def test_every_command_names_the_cause(kt_moe, hub, sums, cli_checkpoint, name, cause):
    write_repository("gguf")
    hub.push("someone/gguf", "gguf-0")
    for repository in ("someone/gated", "someone/dropped"):
        hub.push(repository, cli_checkpoint)
    hub.gated.add("someone/gated")
    hub.faults = {"config.json": "drop"} if "dropped" in name else {}
    if "offline" in name:
        hub.go_offline()
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": name}))
    for command in (
        ("train", "--model", name, "--data", sums),
        ("chat", name),
        ("inspect", name),
        ("verify", name),
        ("merge", "adapter"),
        ("export", "adapter", "--to", "vllm"),
    ):
        assert cause in kt_moe(*command).cause, command


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "gguf"])
def test_a_run_whose_base_is_out_of_reach_says_why_and_goes_on_later(kt_moe, hub, sums, monkeypatch, kind):
    _, name = write_repository(kind)
    hub.push(NAME, f"{kind}-0")
    hub.gated.add(NAME)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    last = max(file.name for file in Path(f"{kind}-0").iterdir() if file.suffix in (".gguf", ".safetensors"))
    start = "train", "--model", name, "--data", sums, "--rank", 2, "--steps", 1, "--output", "run"
    hub.faults = {last: "cut"}
    assert f"{last} of {NAME} could not be downloaded" in kt_moe(*start).cause
    hub.faults = {last: "cut once"}
    succeeds(kt_moe(*start))

    later = [
        ("train", "--resume", "run", "--steps", 2),
        ("chat", "run", "--prompt", "1", "--max-tokens", 1),
        ("merge", "run"),
    ]
    export = "export", "run", "--to", "vllm"  # It reads no weights of a safetensors checkpoint.
    for cause, change in {
        "is gated": lambda patch: patch.delenv("HF_TOKEN"),
        "the Hub shows no repository": lambda patch: patch.setattr(hub, "commits", {}),
        "has no revision": lambda patch: patch.setitem(hub.commits, NAME, {40 * "0": {}}),
        "in offline mode": lambda patch: patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        f"{last} of {NAME} could not be downloaded": lambda patch: patch.setattr(hub, "faults", {last: "cut"}),
    }.items():
        shutil.rmtree(hub.cache, ignore_errors=True)
        with monkeypatch.context() as patch:
            change(patch)
            for command in later + [export] * (last not in cause):
                assert cause in kt_moe(*command).cause, command
    for command in (*later, export):
        succeeds(kt_moe(*command))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["experts", "full"])
def test_weights_train_by_name(kt_moe, hub, sums, cli_checkpoint, method):
    hub.push(NAME, cli_checkpoint)
    common = "--data", sums, "--method", method, "--threads", 1, "--warmup", 0, "--schedule", "constant"
    succeeds(kt_moe("train", "--model", NAME, *common, "--steps", 1, "--output", "named"))
    hub.go_offline()
    succeeds(kt_moe("train", "--resume", "named", "--steps", 2))
    succeeds(kt_moe("train", "--model", cli_checkpoint, *common, "--steps", 2, "--output", "local"))
    assert weights("named/model").keys() == weights(cli_checkpoint).keys()
    torch.testing.assert_close(weights("named/model"), weights("local/model"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_new_process_finds_the_hub_by_its_variables(hub, sums, cli_checkpoint):
    hub.push(NAME, cli_checkpoint)
    code = f"""
import sys, transformers, kt_kernel
from kt_kernel.cli import main
kt_kernel.from_pretrained("{NAME}")
assert main(["train", "--model", "{NAME}", "--data", "{sums}", "--steps", "1"]) == 0
kt_kernel.enable()
print(transformers.AutoModelForCausalLM.from_pretrained("{NAME}"))
"""
    for offline in "01":
        environment = os.environ | hub.environment | {"HF_HUB_OFFLINE": offline}
        hub.requests.clear()
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
        assert "PackedLinearExperts" in done.stdout, done.stderr
        assert bool(hub.requests) == (offline == "0")


@pytest.mark.parametrize("kind", ["sharded", "gguf"])
def test_a_model_that_cannot_fit_is_refused_before_it_is_downloaded(hub, kt_moe, sums, monkeypatch, kind):
    _, name = write_repository(kind)
    hub.push(NAME, f"{kind}-0")
    monkeypatch.setattr("kt_kernel.checkpoint._hub_headers._LARGE", 0)
    assert "0.1 GB is available" in kt_moe("train", "--model", name, "--data", sums, "--memory", 0.1).cause
    assert [file for file in hub.cache.rglob("*") if file.suffix in (".gguf", ".safetensors")] == []


@pytest.mark.slow
def test_inspect_reads_only_the_header_of_a_gguf_file_on_the_hub(hub, kt_moe, monkeypatch):
    file, name = write_repository("gguf")
    hub.push(NAME, "gguf-0")
    monkeypatch.setattr("kt_kernel.checkpoint._hub_headers._LARGE", 0)
    remote, local = (succeeds(kt_moe("inspect", model, "--memory", 8)).out for model in (name, file))
    assert not list(hub.cache.rglob("*.gguf"))
    assert remote.partition(" (")[2].partition("tokens/s")[0] == local.partition(" (")[2].partition("tokens/s")[0]
