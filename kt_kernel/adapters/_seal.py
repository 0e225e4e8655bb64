"""Tells an adapter's weights that were damaged from those that another program has saved again.

Both differ from the digest in kt_moe.json. So our safetensors files also carry a mark in their header's padding, which
damage leaves in place and another program's save does not write, even if it keeps the metadata.
"""

import shutil
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from kt_kernel.base._checksums import checksum
from kt_kernel.checkpoint._shards import read_header

_MARK = b" " * 8  # The format allows any padding, and safetensors itself writes at most seven spaces.


def _header(file: BinaryIO) -> bytes:
    return file.read(int.from_bytes(file.read(8), "little"))


def seal(weights: Path) -> dict[str, Any]:
    """Marks a draft of the weights, and gives the entries for kt_moe.json."""
    if is_marked := weights.suffix == ".safetensors":  # The header grows, so the tensors are copied behind a new one.
        with weights.open("rb") as old, (marked := weights.with_suffix(".marked")).open("wb") as new:
            header = _header(old) + _MARK
            new.write(len(header).to_bytes(8, "little") + header)
            shutil.copyfileobj(old, new, 2**20)
        marked.replace(weights)
    return {"weights_xxh3_128": checksum(weights), "weights_are_marked": is_marked}


def was_saved_again(weights: Path, config: Path, entries: dict[str, Any]) -> bool:
    """Of weights whose digest is not the one in `entries`."""
    if weights.suffix != ".safetensors":  # PyTorch's files are zip archives, which have checksums of their own.
        try:
            with zipfile.ZipFile(weights) as archive:
                return archive.testzip() is None
        except zipfile.BadZipFile:
            return False
    metadata = read_header(weights)[1]
    with weights.open("rb") as file:
        is_marked = _header(file).endswith(_MARK)
    if entries.get("weights_are_marked") or is_marked:
        return not is_marked
    # Older saves have no mark. They kept PEFT's metadata, and ended the config with a line break, as PEFT does not.
    return metadata != {"format": "pt"} or not config.read_bytes().endswith(b"\n")
