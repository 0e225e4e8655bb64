"""Tells an adapter's weights that were damaged from those that another program has saved again.

Both differ from the digest in kt_moe.json. So our safetensors files also carry a mark in their metadata, which damage
leaves in place and another program's save does not write.
"""

import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

from kt_kernel.base._checksums import checksum
from kt_kernel.formats._shards import read_header

_MARK = "kt_moe"


def _mark(weights: Path) -> None:
    """The header grows, so the tensors are copied behind a new one. PEFT takes no metadata of ours."""
    with weights.open("rb") as old:
        header = json.loads(old.read(int.from_bytes(old.read(8), "little")))
        metadata = header.pop("__metadata__", {}) | {_MARK: "1"}
        text = json.dumps({"__metadata__": metadata, **header}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with (marked := weights.with_suffix(".marked")).open("wb") as new:
            new.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(old, new, 2**20)
    marked.replace(weights)


def seal(weights: Path) -> dict[str, Any]:
    """Marks a draft of the weights, and gives the entries for kt_moe.json."""
    if is_marked := weights.suffix == ".safetensors":
        _mark(weights)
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
    if entries.get("weights_are_marked") or _MARK in metadata:
        return _MARK not in metadata
    # Older saves have no mark. They kept PEFT's metadata, and ended the config with a line break, as PEFT does not.
    return metadata != {"format": "pt"} or not config.read_bytes().endswith(b"\n")
