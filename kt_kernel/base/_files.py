"""The one way that we write files: a crash or a power cut leaves the old file or the new one, never half of either."""

import errno
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

UNFINISHED = ".unfinished"  # how the names of a folder of drafts and of its lock begin
_MOVING = "moving"  # among the drafts: an empty file for each name that is on its way into a folder that was empty


@contextmanager
def locked(file: Path, busy: str | None = None) -> Iterator[None]:
    """Waits for the lock, or with `busy` raises that message if it is taken.

    `file` is removed afterwards. The system frees the lock of a process that dies, so a stale file does no harm.
    """
    lock = FileLock(file, fallback_to_soft=False)  # A killed job's marker file would keep out every other host.
    try:
        lock.acquire(blocking=busy is None)
    except TimeoutError:
        raise ValueError(busy) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # as on some network file systems
            raise
        message = f"{file.parent} has no locks ({error.strerror}), so a second writer there would go unnoticed"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    try:
        yield
    finally:
        file.unlink(missing_ok=True)
        lock.release()


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _empty_folder(drafts: Path, target: Path) -> Iterator[Path]:
    """Two levels deep, since Trainer takes any direct subfolder with weights for a named adapter.

    Scripts often save from every rank, so writers take turns.
    """
    if drafts.is_symlink():
        raise NotADirectoryError(f"{drafts} is a link, and that name is needed for drafts: remove it")
    with locked(drafts.with_name(f"{drafts.name}.lock")):
        try:
            shutil.rmtree(stage := drafts / "files", ignore_errors=True)  # a killed writer's
            stage.mkdir(parents=True)
            yield stage
        except OSError as error:
            if error.errno and error.filename is None:  # A failed write, as on a full disk, names no file.
                error.filename = os.fspath(target)
            raise
        finally:
            shutil.rmtree(drafts, ignore_errors=True)


def _beside(target: Path) -> Path:
    return target.with_name(f"{UNFINISHED}-{target.name[:200]}")


@contextmanager
def staged_file(file: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path of the same name to write at. It replaces `file` when the block ends without an error."""
    file = Path(file)
    with _empty_folder(_beside(file), file) as stage:
        yield (draft := stage / file.name)
        _flush(draft)
        draft.replace(file)
        _flush(file.parent)


def _move_files(stage: Path, folder: Path, replaces: re.Pattern[str] | None) -> None:
    # Weights go first: a first save then never has a config that promises weights that are not there.
    files = [path for path in stage.rglob("*") if path.is_file()]
    files.sort(key=lambda path: (path.suffix == ".json", path.name == "config.json"))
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
    with _empty_folder(folder / UNFINISHED if folder.is_dir() else _beside(folder), folder) as stage:
        yield stage
        _flush(*stage.rglob("*"), stage)
        if folder.is_dir():
            _move_files(stage, folder, replaces)
        else:
            stage.rename(folder)
            _flush(folder.parent)


def _half_moved(folder: Path) -> set[str]:
    return {mark.name for mark in (folder / UNFINISHED / _MOVING).glob("*")}


def require_empty(folder: Path) -> None:
    """What a killed `staged_empty_folder` left does not count, and nor does a file system's own folder."""
    left = {UNFINISHED, f"{UNFINISHED}.lock", "lost+found", *_half_moved(folder)}
    if folder.exists() and (not folder.is_dir() or any(path.name not in left for path in folder.iterdir())):
        raise FileExistsError(f"{folder} exists already, and is not an empty folder")


def _take_back(folder: Path) -> None:
    for path in (folder / name for name in _half_moved(folder)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    shutil.rmtree(folder / UNFINISHED / _MOVING, ignore_errors=True)


@contextmanager
def staged_empty_folder(folder: Path) -> Iterator[Path]:
    """`staged_folder` for a `folder` that must be new or empty. After any interruption, it still counts as empty.

    An empty folder is not replaced by a rename, since it may be a mount point or some process's current folder.
    """
    require_empty(folder)
    exists = folder.is_dir()
    with _empty_folder(folder / UNFINISHED if exists else _beside(folder), folder) as stage:
        _take_back(folder)
        require_empty(folder)  # Another writer may have had its turn meanwhile.
        yield stage
        _flush(*stage.rglob("*"), stage)
        if not exists:
            stage.rename(folder)
            _flush(folder.parent)
            return
        (marks := stage.with_name(_MOVING)).mkdir()
        for path in stage.iterdir():
            (marks / path.name).touch()
        _flush(marks, marks.parent, folder)
        try:
            _move_files(stage, folder, None)
        except BaseException:
            _take_back(folder)
            raise
        marks.rename(stage / _MOVING)  # All the marks go at once.
