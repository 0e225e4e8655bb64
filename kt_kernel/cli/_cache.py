"""`kt-moe cache`: lists the packed experts that lie on disk, and removes them."""

import os
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from kt_kernel.base._files import UNFINISHED
from kt_kernel.base._report import print_table, say, size
from kt_kernel.weights._packed_cache import SUFFIX, default_folder, read_header, remove

_OURS = re.compile(rf"({UNFINISHED}-)?[0-9a-f]{{32}}{SUFFIX}")


def _model_of(path: Path) -> str:
    if path.is_dir():
        return "(unfinished)"
    with suppress(ValueError), path.open("rb") as file:
        return read_header(file).model or "(unnamed)"  # Earlier releases wrote no name.
    return "(unreadable)"


def _bytes(path: Path) -> int:
    """On disk: the files have holes."""
    return sum(512 * file.stat().st_blocks for file in (path.rglob("*") if path.is_dir() else [path]))


def run(options: Namespace) -> int:
    folder = Path(options.folder) if options.folder else default_folder()
    if options.folder and not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    models: dict[str, list[Path]] = {}
    for path in sorted(path for path in folder.glob("*") if _OURS.fullmatch(path.name)):
        models.setdefault(_model_of(path), []).append(path)
    say("folder", str(folder))
    if options.remove is None:
        rows = [(model, len(files), size(sum(map(_bytes, files)))) for model, files in sorted(models.items())]
        if rows:
            print_table(("model", "files", "size"), rows)
        say("in all", size(sum(_bytes(file) for files in models.values() for file in files)))
        if rows:
            say("to remove", "add --remove for all of it, or --remove MODEL")
        return 0
    names = [name if name in models else os.path.abspath(name) for name in options.remove or models]
    for asked, name in zip(options.remove, names, strict=False):
        if name not in models:
            raise ValueError(f"{folder} holds nothing of {asked}")
    files = [file for name in dict.fromkeys(names) for file in models[name]]
    freed = sum(map(_bytes, files))
    for file in files:
        remove(file)
    say("removed", f"{len(files):,} files, {size(freed)}")
    return 0
