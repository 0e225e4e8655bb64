"""Models and adapters by their names on the Hub."""

import pickle
import shutil

import pytest
import torch
from hf_support import adapted, assert_other_logits, assert_same_logits, edit_json, logits
from huggingface_hub import snapshot_download
from mock_hub import TOKEN, hub_for_this_process
from peft import PeftModel
from tiny_gguf import write_gguf
from tiny_models import tiny_model, write_tiny_checkpoint

import kt_kernel

NAME = "someone/tiny"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("repositories")
    write_tiny_checkpoint(root / "single")
    write_tiny_checkpoint(root / "sharded", max_shard_size="100KB")
    write_tiny_checkpoint(root / "newer", seed=1)
    edit_json(root / "single" / "generation_config.json", eos_token_id=[2, 7])
    return root


@pytest.fixture(scope="module")
def expected():
    return logits(tiny_model())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hub_for_this_process(tmp_path / "home") as hub:
        yield hub


def load(name=NAME, **options):
    return kt_kernel.from_pretrained(name, threads=1, **options)


@pytest.mark.parametrize(("kind", "is_mirror"), [("single", False), ("sharded", False), ("sharded", True)])
def test_a_model_loads_by_name_and_then_without_the_hub(hub, folders, expected, kind, is_mirror):
    commit, hub.is_mirror = hub.push(NAME, folders / kind), is_mirror
    assert_same_logits(logits(model := load()), expected)
    assert model.name_or_path == NAME
    assert model.generation_config.eos_token_id == ([2, 7] if kind == "single" else 2)
    hub.requests.clear()
    assert_same_logits(logits(load(local_files_only=True)), expected)
    hub.go_offline()
    assert_same_logits(logits(load()), expected)
    assert_same_logits(logits(load(revision=commit)), expected)
    assert not hub.requests


@pytest.mark.parametrize("cut_off", ["go_offline", "unplug"])
def test_a_model_that_another_program_downloaded_loads_without_the_hub(hub, folders, expected, cut_off):
    hub.push(NAME, folders / "sharded")
    snapshot_download(NAME)
    getattr(hub, cut_off)()
    assert_same_logits(logits(load()), expected)


def test_a_commit_stays_as_it_was_and_is_asked_for_once(hub, folders, expected):
    first, _ = hub.push(NAME, folders / "sharded"), hub.push(NAME, folders / "newer")
    assert_other_logits(logits(load()), expected)
    assert_same_logits(logits(load(revision=first)), expected)
    hub.requests.clear()
    load(revision=first)
    assert not hub.requests


def test_a_push_during_a_load_does_not_reach_it(hub, folders, expected):
    hub.push(NAME, folders / "single")
    answer = hub.answer

    def answer_and_push(path, token):
        result = answer(path, token)
        if "/resolve/" in path and sum(seen == path for seen in hub.requests) == 2:  # once a file has been sent
            hub.push(NAME, folders / "newer")
        return result

    hub.answer = answer_and_push
    assert_same_logits(logits(load()), expected)
    assert len(hub.commits[NAME]) == 2


def test_a_subfolder_and_a_cache_of_ones_own(hub, folders, expected, tmp_path):
    hub.push(NAME, folders)
    assert_same_logits(logits(load(subfolder="sharded", cache_dir=tmp_path / "own")), expected)
    assert not hub.cache.exists()


def test_a_pickled_model_does_not_hold_the_token(hub, folders, expected):
    hub.push(NAME, folders / "sharded")
    hub.gated.add(NAME)
    pickled = pickle.dumps(load(token=TOKEN))
    assert TOKEN.encode() not in pickled
    assert_same_logits(logits(pickle.loads(pickled)), expected)


def test_a_gated_model_needs_its_token(hub, folders, expected):
    hub.push(NAME, folders / "single")
    hub.gated.add(NAME)
    with pytest.raises(OSError, match=f"{NAME} is gated.*hf auth login"):
        load()
    assert_same_logits(logits(load(token=TOKEN)), expected)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("someone/other", {}, "no folder someone/other, and the Hub shows no repository"),
        ("someone/other", {"token": TOKEN}, "no folder someone/other, and the Hub shows no repository"),
        (NAME, {"revision": "v2"}, f"{NAME} has no revision v2"),
        (NAME, {"local_files_only": True}, f"the cache lacks config.json of {NAME}, and in offline mode"),
        ("no such model", {}, "no folder no such model, and that is not a name on the Hub"),
    ],
)
def test_a_name_that_leads_nowhere_is_refused_with_the_cause(hub, folders, name, options, cause):
    hub.push(NAME, folders / "single")
    with pytest.raises(OSError, match=cause):
        load(name, **options)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("config.json", "has no config.json"),
        ("*-00002-of-*", "lacks the shard model-00002"),
        ("*.index.json", "neither"),
    ],
)
def test_a_file_that_the_repository_lacks_is_named(hub, folders, tmp_path, file, cause):
    next(shutil.copytree(folders / "sharded", tmp_path / "copy").glob(file)).unlink()
    hub.push(NAME, tmp_path / "copy")
    with pytest.raises(FileNotFoundError, match=f"{NAME} .*{cause}"):
        load()


@pytest.mark.parametrize("fault", ["drop", 503])
@pytest.mark.parametrize("file", ["adapter_config.json", "generation_config.json", "model.safetensors"])
def test_a_failed_request_is_never_taken_for_a_missing_file(hub, folders, expected, file, fault):
    hub.push(NAME, folders / "single")
    hub.faults[file] = fault
    with pytest.raises(OSError, match=f"lacks {file} of {NAME}, and the request to the Hub failed"):
        load()
    hub.faults.clear()
    assert_same_logits(logits(load()), expected)


def test_a_download_that_breaks_off_is_resumed_or_named(hub, folders, expected):
    hub.push(NAME, folders / "single")
    hub.faults["model.safetensors"] = "cut"
    with pytest.raises(OSError, match=f"model.safetensors of {NAME} could not be downloaded"):
        load()
    hub.go_offline()
    with pytest.raises(OSError, match=f"the cache lacks model.safetensors.* of {NAME}, and in offline mode"):
        load()


def test_a_download_that_breaks_off_once_goes_on(hub, folders, expected):
    hub.push(NAME, folders / "single")
    hub.faults["model.safetensors"] = "cut once"
    assert_same_logits(logits(load()), expected)
    assert not hub.faults


def test_without_a_connection_or_a_copy_the_cause_is_the_connection(hub):
    hub.unplug()
    with pytest.raises(OSError, match="no connection to the Hub"):
        load()


def test_an_adapter_loads_by_name_in_every_way(hub, folders, tmp_path):
    (model := adapted(lora_dropout=0.25)).save_pretrained("adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=NAME)
    hub.push(NAME, folders / "single")
    commit = hub.push("someone/adapter", "adapter")
    for cut_off in (lambda: None, hub.go_offline):
        cut_off()
        loaded = kt_kernel.load_adapter(load(), "someone/adapter", revision=commit)
        assert loaded.peft_config["default"].lora_dropout == 0.25
        for each in (loaded, PeftModel.from_pretrained(load(), "someone/adapter"), load("someone/adapter")):
            assert_same_logits(logits(each), logits(model))


def test_a_split_gguf_file_loads_by_name_and_its_repository_says_how(hub, tmp_path):
    (tmp_path / "files" / "Q4").mkdir(parents=True)
    write_gguf(tmp_path / "files" / "Q4" / "tiny.gguf", split_max_tensors=10)
    first, *others = sorted((tmp_path / "files" / "Q4").iterdir())
    assert others
    hub.push(NAME, "files")
    with pytest.raises(FileNotFoundError, match=f"no config.json; name one of .* {NAME}/Q4/{first.name}$"):
        load()
    with pytest.raises(FileNotFoundError, match=f"{NAME} has no Q5.gguf; name one of"):
        load(gguf_file="Q5.gguf")
    models = [load(gguf_file=f"Q4/{others[0].name}")]
    hub.go_offline()
    for model in (*models, load(f"{NAME}/Q4/{first.name}")):
        assert torch.equal(logits(model), logits(load(first)))
    for place in ([NAME, f"Q4/{first.name}"], [f"{NAME}/Q4/{first.name}"]):
        assert kt_kernel.load_gguf_tokenizer(*place).vocab == kt_kernel.load_gguf_tokenizer(first).vocab
