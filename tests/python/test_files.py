"""The one writer of files and folders."""

import errno
import fcntl
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kt_kernel.base._files import staged_file, staged_folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_write_changes_nothing(exists, tmp_path):
    if exists:
        (tmp_path / "folder").mkdir()
        for name in ("file", "folder/a"):
            (tmp_path / name).write_text("old")
    before = contents(tmp_path)
    with pytest.raises(KeyError), staged_file(tmp_path / "file") as draft, staged_folder(tmp_path / "folder") as stage:
        draft.write_text("new")
        (stage / "a").write_text("new")
        raise KeyError
    assert contents(tmp_path) == before


def test_data_is_flushed_before_it_gets_its_name_and_the_name_after(tmp_path, monkeypatch):
    flushed, target = [], tmp_path / "folder"
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append((Path(f"/dev/fd/{fd}").resolve().name, target.exists())))
    with staged_folder(target) as stage:
        (stage / "a").write_text("new")
    assert flushed == [("a", False), (stage.name, False), (tmp_path.name, True)]


def test_a_folder_that_exists_keeps_its_other_files_but_not_those_that_are_replaced(tmp_path):
    for name in ("notes", "weights.1", "weights.2"):
        (tmp_path / name).write_text("old")
    with staged_folder(tmp_path, re.compile(r"weights\.\d")) as stage:
        (stage / "weights.1").write_text("new")
    assert contents(tmp_path) == {"notes": "old", "weights.1": "new"}


def test_writers_of_one_file_take_turns(tmp_path):
    def add_one(_):
        with staged_file(count) as draft:
            draft.write_text(str(int(count.read_text()) + 1))

    (count := tmp_path / "count").write_text("0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(40)))
    assert contents(tmp_path) == {"count": "40"}


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def test_a_file_system_without_locks_is_written_to_with_a_warning(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(RuntimeWarning, match="has no locks"), staged_file(tmp_path / "file") as draft:
        draft.write_text("new")
    assert contents(tmp_path) == {"file": "new"}
