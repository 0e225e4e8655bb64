"""The base of a run: where it is, and the proof that a resumed run has the one that it began with."""

import json
from pathlib import Path

from kt_kernel.base._checksums import checksums
from kt_kernel.checkpoint._hub import fetch, locate, pinned
from kt_kernel.checkpoint._hub_names import gguf_by_name
from kt_kernel.checkpoint._shards import INDEX_FILE, SINGLE_FILE
from kt_kernel.checkpoint.gguf._file import is_gguf, part_names
from kt_kernel.train._folder import Run
from kt_kernel.train._ranks import from_first_rank

_CONFIG = "config.json"


def locate_base(name: str, run: Run) -> str:
    """Keeps a base from the Hub on one commit from now on. Gives the path of a GGUF file, and otherwise `name`."""
    place = gguf_by_name(name) or (name, _CONFIG)
    run.revision = from_first_rank(lambda: pinned(*place, {"revision": run.revision})["revision"])
    name = locate(name, None, hub := {"revision": run.revision})
    if run.digest is None and not is_gguf(name) and fetch(name, "adapter_config.json", hub):
        raise ValueError(f"{name} holds an adapter, which would be left out: train on the result of kt-moe merge")
    return name


def _base_files(name: str, revision: str | None) -> tuple[Path, set[str]]:
    if is_gguf(name):
        return Path(name).parent, set(part_names(Path(name).name))
    folder = Path(str(fetch(name, _CONFIG, {"revision": revision}, needed=True))).parent
    names = {file for file in (_CONFIG, SINGLE_FILE, INDEX_FILE) if (folder / file).is_file()}
    if INDEX_FILE in names and SINGLE_FILE not in names:
        names.update(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values())
    return folder, names


def identify_base(name: str, run: Run) -> tuple[dict[str, str], str | None]:
    """The checksums of its files, which are read whole, and its commit if it is from the Hub."""
    folder, names = _base_files(name, run.revision)
    found = from_first_rank(lambda: checksums(folder, names))
    if run.model_files and (changed := sorted(found.items() ^ run.model_files.items())):
        cause = f"{folder / changed[0][0]} has changed since {run.folder} began"
        raise ValueError(f"{cause}: put the base model back as it was, or start a new run")
    return found, run.revision
