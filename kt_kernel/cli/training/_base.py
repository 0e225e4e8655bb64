"""The proof that a resumed run has the base that it began with."""

import json
from pathlib import Path

from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from kt_kernel.cli.training._folder import Run
from kt_kernel.cli.training._integrity import checksums
from kt_kernel.cli.training._ranks import from_first_rank
from kt_kernel.formats.gguf._file import is_gguf, part_names


def _base_files(name: str, revision: str | None) -> tuple[Path, set[str]]:
    if is_gguf(name):
        return Path(name).parent, set(part_names(Path(name).name))
    folder = Path(str(cached_file(name, CONFIG_NAME, revision=revision))).parent
    names = {file for file in (CONFIG_NAME, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME) if (folder / file).is_file()}
    if SAFE_WEIGHTS_INDEX_NAME in names and SAFE_WEIGHTS_NAME not in names:
        names.update(json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"].values())
    return folder, names


def identify_base(name: str, run: Run) -> tuple[dict[str, str], str | None]:
    """The checksums of its files, which are read whole, and its commit if it is from the Hub."""
    folder, names = _base_files(name, run.revision)
    found = from_first_rank(lambda: checksums(folder, names))
    if run.model_files and (changed := sorted(found.items() ^ run.model_files.items())):
        cause = f"{folder / changed[0][0]} has changed since {run.folder} began"
        raise ValueError(f"{cause}: put the base model back as it was, or start a new run")
    return found, None if Path(name).exists() else folder.name
