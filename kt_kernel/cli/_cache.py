"""`kt-moe cache`: lists the packed experts that lie on disk, and removes them."""

import os
from argparse import Namespace
from pathlib import Path

from kt_kernel.base._printing import print_table, say, size
from kt_kernel.weights._packed_cache import default_folder, disk_bytes, files_by_model, remove


def run(options: Namespace) -> int:
    folder = Path(options.folder) if options.folder else default_folder()
    if options.folder and not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    models = files_by_model(folder)
    say("folder", str(folder))
    if options.remove is None:
        rows = [(model, len(files), size(sum(map(disk_bytes, files)))) for model, files in sorted(models.items())]
        if rows:
            print_table(("model", "files", "size"), rows)
        say("in all", size(sum(disk_bytes(file) for files in models.values() for file in files)))
        if rows:
            say("to remove", "add --remove for all of it, or --remove MODEL")
        return 0
    names = [name if name in models else os.path.abspath(name) for name in options.remove or models]
    for asked, name in zip(options.remove, names, strict=False):
        if name not in models:
            raise ValueError(f"{folder} holds nothing of {asked}")
    files = [file for name in dict.fromkeys(names) for file in models[name]]
    freed = sum(map(disk_bytes, files))
    for file in files:
        remove(file)
    say("removed", f"{len(files):,} files, {size(freed)}")
    return 0
