"""What the packed cache puts on disk: the user is told first, and can list and remove it."""

import fcntl
import re
import shlex
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hf_support import logits
from mock_hub import hub_for_this_process
from tiny_gguf import write_gguf
from tiny_models import tiny_model, write_tiny_checkpoint

import kt_kernel

IN_MEMORY = "(a model in memory)"


@pytest.fixture(autouse=True)
def folder(kt_moe, monkeypatch, tmp_path):
    """The default one. This process is the first of two ranks on its host."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    return tmp_path / "cache" / "kt-moe" / "packed"


@pytest.fixture(params=["from_pretrained", "offload_experts"])
def load(request, cli_checkpoint):
    def load(**options):
        given = cli_checkpoint if request.param == "from_pretrained" else tiny_model()
        return getattr(kt_kernel, request.param)(given, threads=1, **options)

    load.model = str(cli_checkpoint) if request.param == "from_pretrained" else IN_MEMORY
    return load


def listed(kt_moe, *options):
    """The number of files of each model."""
    rows = re.findall(r"^(.+?) +(\d+) +[\d.]+ [kM]B$", kt_moe("cache", *options).out, re.MULTILINE)
    return {model: int(files) for model, files in rows}


@pytest.mark.parametrize("own", [None, "my own; cache"])
def test_the_first_load_says_where_and_how_much_and_its_command_lists_that(kt_moe, load, folder, capsys, own):
    load(packed_cache=own)
    (notice,) = capsys.readouterr().err.splitlines()
    folder = Path(own or folder)
    written = sum(file.stat().st_size for file in folder.iterdir())
    assert f"writes {written / 1e9:.3g} GB of packed experts to {folder}," in notice
    load(packed_cache=own)
    assert not capsys.readouterr().err
    program, command, *options = shlex.split(notice.split("`")[1])
    assert (program, command, listed(kt_moe, *options)) == ("kt-moe", "cache", {load.model: 2})


def test_one_rank_of_a_host_speaks_and_a_single_process_writes_nothing(load, folder, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "1")
        patch.setenv("LOCAL_WORLD_SIZE", "1")
        load()
    assert not folder.exists()
    monkeypatch.setenv("LOCAL_RANK", "1")
    load()
    assert (len([*folder.glob("*.packed")]), capsys.readouterr().err) == (2, "")


def test_a_disk_that_holds_one_layer_but_not_all_is_refused_before_anything_is_written(load, folder, monkeypatch):
    load(packed_cache="measured")
    needed = sum(file.stat().st_size for file in Path("measured").iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(OSError, match=re.escape(f"of {load.model} need {needed / 1e9:.3g} GB in {folder}, and")):
        load()
    assert not folder.parent.exists()
    load(packed_cache="measured")  # Files that are there need no room.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    load()


def test_under_expert_parallel_the_shares_of_all_ranks_on_the_host_are_counted(load, folder, monkeypatch, capsys):
    def load_rank(rank, cache):
        for name, value in {"WORLD_SIZE": 4, "RANK": rank, "LOCAL_RANK": rank % 2}.items():
            monkeypatch.setenv(name, str(value))
        load(expert_parallel=True, packed_cache=cache)

    for rank in (2, 3):
        load_rank(rank, "measured")
    needed = sum(file.stat().st_size for file in Path("measured").iterdir())
    assert f"writes {needed / 1e9:.3g} GB" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    for rank in (2, 3):
        with pytest.raises(OSError, match=f"need {needed / 1e9:.3g} GB"):
            load_rank(rank, True)
        load_rank(rank, "measured")
    assert not folder.exists()


def test_each_model_is_listed_by_its_name_and_removed_alone(kt_moe, folder, tmp_path):
    write_tiny_checkpoint(Path("local"))
    write_gguf(tmp_path / "parts.gguf", split_max_tensors=10)
    part = min(tmp_path.glob("*.gguf"))
    with hub_for_this_process(tmp_path / "home") as hub:
        commit = hub.push("someone/tiny", "local")
        models = [kt_kernel.from_pretrained(name, threads=1) for name in ("someone/tiny", "local", part.name)]
        kt_kernel.from_pretrained(hub.cache / "models--someone--tiny/snapshots" / commit, "int8", threads=1)
    kt_kernel.offload_experts(tiny_model(), threads=1)
    (folder / "notes.packed").write_text("not ours")
    expected = {"someone/tiny": 4, str(tmp_path / "local"): 2, str(part): 2, IN_MEMORY: 2}
    assert listed(kt_moe) == expected
    assert "holds nothing of other" in kt_moe("cache", "--remove", "local", "other").cause
    assert listed(kt_moe) == expected
    before = [logits(model) for model in models]
    assert kt_moe("cache", "--remove", "local", "someone/tiny").line("removed").startswith("6 files")
    assert listed(kt_moe) == {str(part): 2, IN_MEMORY: 2}
    assert kt_moe("cache", "--remove").status == 0
    assert [file.name for file in folder.iterdir()] == ["notes.packed"]
    assert all(map(torch.equal, map(logits, models), before))


def test_a_draft_is_removed_once_no_process_writes_it(kt_moe, folder):
    (draft := folder / f".unfinished-{32 * 'a'}.packed").mkdir(parents=True)
    (draft / "half").write_bytes(bytes(5000))
    Path(f"{draft}.lock").touch()
    assert listed(kt_moe) == {"(unfinished)": 1}
    with (folder / f"{32 * 'a'}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (remover := threading.Thread(target=kt_moe, args=("cache", "--remove"))).start()
        remover.join(0.2)
        assert draft.exists()
    remover.join()
    assert not any(folder.iterdir())


def test_a_cache_that_was_never_written_is_empty_and_a_mistyped_folder_is_an_error(kt_moe):
    assert kt_moe("cache").line("in all") == "0.0 kB"
    assert kt_moe("cache", "--remove").status == 0
    assert f"there is no folder {Path.cwd()}/typo" in kt_moe("cache", "--folder", "typo").cause
