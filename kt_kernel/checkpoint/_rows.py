"""The rows of an embedding, read from its file as they are looked up."""

import os
import re
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from kt_kernel.base._blocks import Extent
from kt_kernel.checkpoint._quantised import Decoded
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.checkpoint.gguf._types import GgufTensor
from kt_kernel.checkpoint.gguf._views import unchanged_source

_WEIGHTS_AT_ONCE = 1 << 20
_SHARD = re.compile(r"(.+)\.shard_(\d+)\.weight")


@dataclass(frozen=True)
class Joined(StoredTensor):
    """A matrix that a checkpoint stores in parts, each with some of its rows. Qwen4's table of n-grams is one."""

    parts: tuple[StoredTensor, ...]

    @staticmethod
    def of(name: str, parts: Sequence[StoredTensor]) -> "Joined":
        shape, nbytes = (sum(one.shape[0] for one in parts), parts[0].shape[1]), sum(one.nbytes for one in parts)
        return Joined(parts[0].file, name, parts[0].dtype_code, shape, 0, nbytes, tuple(parts))

    def extents(self, index: int | None = None) -> list[Extent]:
        return [extent for part in self.parts for extent in part.extents()]

    def read(self, index: int | None = None) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for rows, part in zip(whole.split([part.shape[0] for part in self.parts]), self.parts, strict=True):
            rows.copy_(part.read())
        return whole if index is None else whole[index]


def _are_alike(parts: Sequence[StoredTensor]) -> bool:
    return len({(one.dtype_code, one.shape[1:]) for one in parts}) == 1 and len(parts[0].shape) == 2


def joined(tensors: Mapping[str, StoredTensor], homes: Callable[[str], list[str]]) -> dict[str, StoredTensor]:
    """`tensors`, with a `Joined` in place of the parts of each such matrix. `homes` gives the model's names."""
    result, numbered = dict(tensors), dict[str, dict[int, str]]()
    for match in filter(None, map(_SHARD.fullmatch, tensors)):
        numbered.setdefault(f"{match[1]}.weight", {})[int(match[2])] = match[0]
    for whole, shards in numbered.items():
        names = [shards[number] for number in sorted(shards)]
        if homes(whole) == homes(names[0]) != [] and _are_alike([tensors[name] for name in names]):
            result[whole] = Joined.of(whole, [result.pop(name) for name in names])
    return result


def tensor_of_rows(tensor: StoredTensor) -> StoredTensor | None:
    """The file's own tensor, if each row of this matrix is one run of its bytes."""
    if isinstance(tensor, Joined):
        parts = [rows for part in tensor.parts if (rows := tensor_of_rows(part))]
        return Joined.of(tensor.name, parts) if len(parts) == len(tensor.parts) and _are_alike(parts) else None
    if source := unchanged_source(tensor.source.codes if isinstance(tensor, Decoded) else tensor):
        return source if type(source) is GgufTensor else None  # Its subclasses rearrange the bytes.
    return tensor if type(tensor) is StoredTensor and tensor.dtype_code in ("BF16", "F16", "F32") else None


class StoredRows:
    """It holds the file open, so the rows outlast its removal, and a save that replaces it. A write is an error.

    A pickle has the bytes of all the rows, because the other process could not open a file that is gone.
    """

    _bytes: Tensor | None = None

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor, self._row_bytes = tensor, tensor.nbytes // tensor.shape[0]
        self._parts = parts = tensor.parts if isinstance(tensor, Joined) else (tensor,)
        self._first_rows = list(accumulate((part.shape[0] for part in parts), initial=0))
        self._factor = parts[0].factor(0) if isinstance(parts[0], GgufTensor) else 1
        self._files = {path: path.open("rb", buffering=0) for path in {part.file for part in parts}}
        for file in self._files.values():
            weakref.finalize(self, file.close)
        self._require_unchanged()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_files": {}, "_bytes": self._bytes_of([range(self._tensor.shape[0])])}

    def _require_unchanged(self) -> None:
        for path, part in {part.file: part for part in self._parts}.items():
            part.require_unchanged(self._files[path])

    def _places(self, runs: list[range]) -> Iterator[tuple[StoredTensor, int, int]]:
        """Each is a part, an offset in its file, and a number of bytes."""
        for rows in runs:
            while rows:
                number = bisect_right(self._first_rows, rows.start) - 1
                part, first = self._parts[number], rows.start - self._first_rows[number]
                count = min(len(rows), part.shape[0] - first)
                yield part, part.offset + first * self._row_bytes, count * self._row_bytes
                rows = rows[count:]

    def _bytes_of(self, runs: list[range]) -> Tensor:
        if self._bytes is not None:
            return torch.cat([self._bytes[run.start : run.stop] for run in runs])
        places = [(part, self._files[part.file].fileno(), at, length) for part, at, length in self._places(runs)]
        for _, file, offset, length in places:  # The disk then fetches them all at once.
            os.posix_fadvise(file, offset, length, os.POSIX_FADV_WILLNEED)
        data = torch.empty(sum(map(len, runs)), self._row_bytes, dtype=torch.uint8, device="cpu")
        rest = data.view(-1).numpy().data
        for tensor, file, offset, length in places:
            part, rest = rest[:length], rest[length:]
            while part:
                try:
                    count = os.preadv(file, [part], offset + length - len(part))
                except OSError as error:
                    raise OSError(error.errno, f"cannot read {tensor}: {error.strerror}") from None
                if not count:
                    raise ValueError(f"{tensor.file} is truncated: it ends within {tensor.name}")
                part = part[count:]
        self._require_unchanged()
        return data

    def _values(self, data: Tensor) -> Tensor:
        tensor = self._parts[0]
        values = tensor.decode(data, self._factor) if isinstance(tensor, GgufTensor) else data.view(tensor.dtype)
        values = values.bfloat16()
        if not all(extreme.isfinite() for extreme in values.aminmax()):
            raise ValueError(f"{self._tensor} has a value or a scale that is not finite in torch.bfloat16")
        return values

    def _gather(self, rows: range | list[int]) -> Tensor:
        """Goes a few rows at a time, so that little but the result is in memory."""
        width = self._tensor.shape[1]
        result, step = torch.empty(len(rows), width, dtype=torch.bfloat16, device="cpu"), 1 + _WEIGHTS_AT_ONCE // width
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            runs = [part] if isinstance(part, range) else [range(row, row + 1) for row in part]
            result[first : first + step] = self._values(self._bytes_of(runs))
        return result

    def read(self) -> Tensor:
        return self._gather(range(self._tensor.shape[0]))

    def look_up(self, ids: Tensor) -> Tensor:
        """As `torch.nn.functional.embedding`, in BF16."""
        distinct, places = ids.unique(return_inverse=True)
        rows, count = distinct.tolist(), self._tensor.shape[0]
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"token ids must be int32 or int64, not {ids.dtype}")
        if rows and not 0 <= rows[0] <= rows[-1] < count:
            raise IndexError(
                f"index out of range: the embedding has {count} rows, and none for {rows[-(rows[0] >= 0)]}"
            )
        return self._gather(rows)[places]
