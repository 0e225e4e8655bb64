"""Whether files are whole and unchanged, and why one could not be written."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from kt_kernel.base._checksums import checksums

ADAPTER = "adapter_model.safetensors"


def first_change(source: Path, expected: dict[str, str]) -> str | None:
    """`source` lists the checksums of the files beside it. Where one differs, either of the two may be at fault."""
    folder = source.parent
    for name in expected:
        if not (folder / name).is_file():
            return f"{folder / name} is missing, or else {source} is damaged"
    for name, found in checksums(folder, expected).items():
        if found != expected[name]:
            return f"{folder / name} is damaged, or else {source} is, which has its checksum"
    return None


def is_well_formed(path: Path) -> bool:
    """By the file's own format. PyTorch's files are zip archives, whose checksums it does not read."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
        elif path.suffix in (".pt", ".pth", ".bin"):
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        return path.stat().st_size > 0
    except Exception:  # Damage takes each parser in its own way.
        return False


def _system_cause(error: Exception, file: Path | None) -> str:
    """torch.save does not tell why a write failed, so the system is asked again."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if code := re.search(r"os error (\d+)", str(error)):
        return os.strerror(int(code[1]))
    try:
        with open(file or os.devnull, "ab") as stream:
            stream.write(bytes(2**20))
    except OSError as again:
        return str(again.strerror)
    return str(error)


def write_failure(error: Exception, target: Path, drafts: Path, advice: str, is_model: bool) -> OSError:
    """`drafts` still holds what was being written for `target`."""
    cut = next((path for path in drafts.rglob("*") if path.is_file() and not is_well_formed(path)), None)
    is_adapter = isinstance(error, SafetensorError) and not is_model
    name = cut.name if cut else ADAPTER if is_adapter else ""
    return OSError(f"{target / name} could not be written: {_system_cause(error, cut)}. {advice}")


@contextmanager
def explaining_failure(target: Path, drafts: Path, advice: str, is_model: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise write_failure(error, target, drafts, advice, is_model) from error
