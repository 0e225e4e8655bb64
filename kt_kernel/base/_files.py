"""The one way that we write files: a crash or a power cut leaves the old file or the new one, never half of either."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

UNFINISHED = ".unfinished"  # how the name of a folder of drafts begins


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _claim(drafts: Path) -> int:
    """A locked descriptor of the folder. Scripts often save from every rank, so writers take turns."""
    while True:
        drafts.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            drafts.mkdir()
        with suppress(FileNotFoundError):  # the writer before us removes it as it leaves
            descriptor = os.open(drafts, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)


@contextmanager
def _empty_folder(drafts: Path) -> Iterator[Path]:
    """Two levels deep, since Trainer takes any direct subfolder with weights for a named adapter."""
    descriptor = _claim(drafts)
    try:
        shutil.rmtree(stage := drafts / "files", ignore_errors=True)  # a killed writer's
        stage.mkdir()
        yield stage
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
        with suppress(OSError):  # closing is not enough, if a forked child has the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _beside(target: Path) -> Path:
    return target.with_name(f"{UNFINISHED}-{target.name[:200]}")


@contextmanager
def staged_file(file: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path of the same name to write at. It replaces `file` when the block ends without an error."""
    file = Path(file)
    with _empty_folder(_beside(file)) as stage:
        yield (draft := stage / file.name)
        _flush(draft)
        draft.replace(file)
        _flush(file.parent)


def _move_files(stage: Path, folder: Path, replaces: re.Pattern[str] | None) -> None:
    # Weights go first: a first save then never has a config that promises weights that are not there.
    files = sorted((path for path in stage.rglob("*") if path.is_file()), key=lambda path: path.suffix == ".json")
    targets = [folder / path.relative_to(stage) for path in files]
    for path, target in zip(files, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    for parent in {folder, *(target.parent for target in targets)}:
        matches = {path for path in parent.iterdir() if replaces and replaces.fullmatch(path.name)}
        if matches.intersection(targets):
            for old in matches.difference(targets):
                old.unlink()
        _flush(parent)


@contextmanager
def staged_folder(folder: str | os.PathLike[str], replaces: re.Pattern[str] | None = None) -> Iterator[Path]:
    """Yields an empty folder to write in. When the block ends without an error, its files appear in `folder`.

    A new `folder` appears whole, in one rename. One that exists gets them one by one and keeps its other files, except
    that new files that match `replaces` remove the older matches beside them, which a loader might prefer or mix in.
    """
    folder = Path(folder)
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; a folder is needed")
    with _empty_folder(folder / UNFINISHED if folder.is_dir() else _beside(folder)) as stage:
        yield stage
        for path in (*stage.rglob("*"), stage):
            _flush(path)
        if folder.is_dir():
            _move_files(stage, folder, replaces)
        else:
            stage.rename(folder)
            _flush(folder.parent)
