"""Writing a folder's files so that a crash leaves no half-written one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder. Once the block has written all its files there, each is renamed into `folder`."""
    folder = Path(folder)
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; a folder is needed")
    # Two levels deep, since Trainer takes any direct subfolder with weights for a named adapter.
    unfinished = folder / ".unfinished"
    stage = unfinished / "files"
    shutil.rmtree(unfinished, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        # Weights go first: a first save then never has a config that promises weights that are not there.
        files = sorted((path for path in stage.rglob("*") if path.is_file()), key=lambda path: path.suffix == ".json")
        for path in files:
            _flush(path)
        for path in files:
            target = folder / path.relative_to(stage)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
        _flush(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
