"""Safetensors files, read piece by piece into ordinary memory.

The safetensors package maps a file or reads a whole tensor, and a stacked tensor of experts can be 20 GB.
"""

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8", "BOOL": "bool",
}  # fmt: skip


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    dtype_code: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    @property
    def dtype(self) -> torch.dtype:
        dtype = getattr(torch, DTYPES.get(self.dtype_code, ""), None)
        if dtype is None:
            raise ValueError(f"{self} has the dtype {self.dtype_code}, which cannot be read")
        return dtype

    def read(self, index: int | None = None) -> torch.Tensor:
        """The whole tensor, or `tensor[index]`."""
        if math.prod(self.shape) * self.dtype.itemsize != self.nbytes:
            raise ValueError(f"{self} has {self.nbytes} bytes, which does not fit its shape {list(self.shape)}")
        tensor = torch.empty(self.shape if index is None else self.shape[1:], dtype=self.dtype, device="cpu")
        with self.file.open("rb") as file:
            file.seek(self.offset + (index or 0) * tensor.nbytes)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise ValueError(f"{self.file} is truncated: it ends within {self.name}")
        return tensor

    def __getitem__(self, key: Any) -> torch.Tensor:
        """How transformers reads a lazy tensor."""
        return self.read()[key]


def _read_header(path: Path) -> list[StoredTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(start - 8) if start <= size else b"")
            header.pop("__metadata__", None)
            tensors = []
            for name, entry in header.items():
                begin, end = entry["data_offsets"]
                tensors.append(StoredTensor(path, name, entry["dtype"], (*entry["shape"],), start + begin, end - begin))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{path} is truncated or is not a safetensors file: its header cannot be read") from None
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset + tensor.nbytes > size:
            raise ValueError(f"{path} is truncated: it ends before the end of {tensor.name}")
    return tensors


class Shards:
    """The tensors of some files, by name. Only the headers are read."""

    def __init__(
        self, files: Iterable[Path], origin: str = "", fetch: Callable[[str], Path | None] = lambda _: None
    ) -> None:
        self.origin, self.fetch = origin, fetch
        self.tensors = {tensor.name: tensor for file in files for tensor in _read_header(file)}

    @classmethod
    def open(cls, origin: str, fetch: Callable[[str], Path | None]) -> "Shards":
        """A checkpoint. `fetch` gives the local path of one of its files, or None if there is no such file."""
        if (single := fetch(SINGLE_FILE)) is not None:
            return cls([single], origin, fetch)
        if (index := fetch(INDEX_FILE)) is None:
            raise FileNotFoundError(f"{origin} has neither {SINGLE_FILE} nor {INDEX_FILE}")
        try:
            file_of = dict(json.loads(index.read_text(encoding="utf-8"))["weight_map"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{index} is not an index of shards: it has no readable weight_map") from None
        files = []
        for file, example in sorted({file: name for name, file in file_of.items()}.items()):
            if (path := fetch(file)) is None:
                raise FileNotFoundError(f"{origin} lacks the shard {file}, which holds {example}")
            files.append(path)
        shards = cls(files, origin, fetch)
        for name, file in file_of.items():
            if name not in shards.tensors:
                raise ValueError(f"{file} in {origin} lacks {name}, which the index places there")
        return shards

    @classmethod
    def open_local(cls, path: str | os.PathLike[str]) -> "Shards":
        """A checkpoint's folder, or one safetensors file."""
        path = Path(path)
        if path.is_file():
            return cls([path], str(path))
        if not path.is_dir():
            raise FileNotFoundError(f"there is no checkpoint at {path}")
        return cls.open(str(path), lambda name: path / name if (path / name).is_file() else None)
