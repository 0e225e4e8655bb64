"""Writing a folder's files so that a crash leaves no half-written one."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Scripts often save from every rank, so writers take turns."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # closing is not enough, if a forked child has the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _publish(stage: Path, folder: Path, weight_files: re.Pattern[str]) -> None:
    # Weights go first: a first save then never has a config that promises weights that are not there.
    files = sorted((path for path in stage.rglob("*") if path.is_file()), key=lambda path: path.suffix == ".json")
    targets = [folder / path.relative_to(stage) for path in files]
    for path in files:
        _flush(path)
    for path, target in zip(files, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, target)
    for parent in {target.parent for target in targets if weight_files.fullmatch(target.name)}:
        for old in set(parent.iterdir()).difference(targets):
            if weight_files.fullmatch(old.name):
                old.unlink()
    _flush(folder)


@contextmanager
def staged(folder: str | os.PathLike[str], weight_files: re.Pattern[str]) -> Iterator[Path]:
    """Yields an empty folder. Once the block has written all its files there, each is renamed into `folder`.

    New `weight_files` replace all the older ones beside them, which a loader might prefer or mix in.
    """
    folder = Path(folder)
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; a folder is needed")
    # Two levels deep, since Trainer takes any direct subfolder with weights for a named adapter.
    unfinished = folder / ".unfinished"
    stage = unfinished / "files"
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        shutil.rmtree(unfinished, ignore_errors=True)
        stage.mkdir(parents=True)
        try:
            yield stage
            _publish(stage, folder, weight_files)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
