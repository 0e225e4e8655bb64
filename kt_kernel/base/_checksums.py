"""Checksums of whole files."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

_READERS = 8  # A fast disk needs several, and xxhash lets them run at once.


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = sorted(names)
    with ThreadPoolExecutor(_READERS) as readers:
        return dict(zip(names, readers.map(checksum, (folder / name for name in names)), strict=True))
