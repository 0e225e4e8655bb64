"""Exports and merges beside what must not be lost: other models, a full disk, a killed process."""

import errno
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
import pytest
from hf_support import adapted, lora_config, randomise_adapters, run_python
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tiny_models import write_tiny_checkpoint

import kt_kernel

FOLDER_LAYOUTS = ["per-expert", "vllm", "sglang"]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a base and an adapter for it."""
    folder = tmp_path_factory.mktemp("saved")
    base = kt_kernel.from_pretrained(write_tiny_checkpoint(folder / "base"), threads=1)
    randomise_adapters(kt_kernel.get_peft_model(base, lora_config())).save_pretrained(folder / "adapter")
    kt_kernel.merge_checkpoint(folder / "adapter", folder / "merged")
    return folder


@pytest.mark.parametrize("layout", FOLDER_LAYOUTS)
@pytest.mark.parametrize("victim", ["base", "adapter", "bare adapter", "export that was trained on"])
def test_an_export_is_refused_over_a_model_or_an_adapter(saved, layout, victim, tmp_path):
    if victim == "export that was trained on":
        kt_kernel.export_adapter(saved / "adapter", folder := tmp_path / "victim")
        save_file(load_file(file := folder / "adapter_model.safetensors"), tmp_path / "new", {"format": "pt"})
        (tmp_path / "new").replace(file)
    else:
        ignore = shutil.ignore_patterns("kt_moe.json", "README.md") if victim == "bare adapter" else None
        folder = shutil.copytree(saved / victim.split()[-1], tmp_path / "victim", ignore=ignore)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"victim holds .*choose another place"):
        kt_kernel.export_adapter(saved / "adapter", folder, layout)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("layout", "victim"), [("vllm", "adapter"), ("sglang", "adapter"), ("per-expert", "base")])
def test_a_model_in_memory_is_not_exported_over_them_either(saved, layout, victim, tmp_path):
    before = contents(shutil.copytree(saved / victim, tmp_path, dirs_exist_ok=True))
    with pytest.raises(FileExistsError, match="choose another place"):
        kt_kernel.export_adapter(adapted(), tmp_path, layout)
    assert contents(tmp_path) == before


def test_an_export_replaces_one_of_any_layout_and_keeps_notes_beside_it(saved, tmp_path):
    (tmp_path / "again").mkdir()
    (tmp_path / "again/notes.txt").write_text("mine")
    for layout in FOLDER_LAYOUTS:
        for name in ("again", layout):
            kt_kernel.export_adapter(saved / "adapter", tmp_path / name, layout)
        assert contents(tmp_path / "again") == contents(tmp_path / layout) | {"notes.txt": b"mine"}


def test_another_programs_gguf_adapter_is_not_replaced(saved, tmp_path):
    writer = gguf.GGUFWriter(file := tmp_path / "theirs.gguf", "qwen3moe")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 16.0)
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.ones((2, 48), np.float16))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="not a GGUF adapter that kt-moe exported"):
        kt_kernel.export_adapter(saved / "adapter", file, "gguf")
    assert contents(tmp_path) == before


@contextmanager
def files_limited_to(size):
    """A longer write fails as on a full disk. Python ignores the signal that comes with that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("writer", ["gguf", *FOLDER_LAYOUTS, "adapter", "model"])
def test_a_full_disk_is_an_error_and_leaves_the_old_files_wherever_it_strikes(writer, tmp_path):
    def write(model):
        if writer in ("adapter", "model"):
            model.save_pretrained(tmp_path / "result")
        else:
            kt_kernel.export_adapter(model, tmp_path / "result", writer)

    # At this rank a GGUF file's tensors are small and need no padding, which is when NumPy hides a failed write.
    old, new = (randomise_adapters(adapted(r=4), seed) for seed in (1, 2))
    old, new = (old.merge_and_unload(), new.merge_and_unload()) if writer == "model" else (old, new)
    write(old)
    before = contents(tmp_path)
    largest = max(len(data) for data in before.values() if data)
    for limit in (100, largest // 2, largest - 200, largest - 1):
        with pytest.raises((OSError, SafetensorError), match="File too large"), files_limited_to(limit):
            write(new)
        assert contents(tmp_path) == before


def test_a_merge_on_a_full_disk_names_its_folder_and_leaves_nothing(saved, tmp_path):
    limit = (saved / "merged/model.safetensors").stat().st_size - 1
    with pytest.raises(OSError) as caught, files_limited_to(limit):
        kt_kernel.merge_checkpoint(saved / "adapter", tmp_path / "merged")
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "merged"))
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_merge_into_an_empty_folder_can_be_retried_wherever_it_stopped(saved, is_killed, tmp_path, monkeypatch):
    """A copy of the folder at some moment is what a kill at that moment leaves."""
    (folder := tmp_path / "merged").mkdir()
    replace, moments = os.replace, []

    def moving(source, target):
        if ".unfinished" in str(target):  # A draft is itself written atomically, and no file has moved yet.
            return replace(source, target)
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        if not is_killed and len(moments) == 3:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", moving)
        if is_killed:
            kt_kernel.merge_checkpoint(saved / "adapter", folder)
            assert len(moments) == len(contents(saved / "merged"))
        else:
            with pytest.raises(KeyboardInterrupt):
                kt_kernel.merge_checkpoint(saved / "adapter", folder)
    for left in moments if is_killed else [folder]:
        assert not (left / "config.json").exists()
        (left / "notes.txt").write_text("mine")
        with pytest.raises(FileExistsError):
            kt_kernel.merge_checkpoint(saved / "adapter", left)
        (left / "notes.txt").unlink()
        kt_kernel.merge_checkpoint(saved / "adapter", left)
        assert contents(left) == contents(saved / "merged")


def test_saving_merging_and_exporting_write_no_progress_bars_to_a_file(saved, tmp_path, capfd):
    model = adapted()
    capfd.readouterr()
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "model")
    kt_kernel.merge_checkpoint(saved / "adapter", tmp_path / "merged")
    for layout in ("gguf", *FOLDER_LAYOUTS):
        kt_kernel.export_adapter(saved / "adapter", tmp_path / layout, layout)
    assert capfd.readouterr() == ("", "")


KILLED_WHILE_MERGING = """
import os, signal, kt_kernel
replace = os.replace
os.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), signal.SIGKILL))
kt_kernel.merge_checkpoint(*sys.argv[1:])
"""


@pytest.mark.slow
def test_a_merge_that_was_really_killed_can_be_retried(saved, tmp_path):
    assert run_python(KILLED_WHILE_MERGING, saved / "adapter", tmp_path).returncode == -signal.SIGKILL
    assert len(list(Path(tmp_path).iterdir())) == 2
    kt_kernel.merge_checkpoint(saved / "adapter", tmp_path)
    assert contents(tmp_path) == contents(saved / "merged")
