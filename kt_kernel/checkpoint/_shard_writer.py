"""Writes a checkpoint's safetensors files piece by piece. The safetensors package wants a whole file in memory."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from kt_kernel.checkpoint._shards import DTYPES, INDEX_FILE, StoredTensor

_CODES = {f"torch.{name}": code for code, name in DTYPES.items()}


@dataclass(frozen=True)
class Pending:
    """A tensor that need never exist whole. `pieces` yields its elements in order, in tensors of any shape."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[torch.Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def copied(tensor: StoredTensor, is_stack: bool = False) -> Pending:
    """A stack of matrices passes through one at a time."""
    is_stack = is_stack or (len(tensor.shape) == 3 and tensor.shape[1] > 1)  # and not a convolution's weights
    indices = range(tensor.shape[0]) if is_stack else [None]
    return Pending(tensor.name, tensor.dtype, tensor.shape, lambda: map(tensor.read, indices))


def write_tensors(
    file: Path,
    tensors: Sequence[Pending],
    advance: Callable[[int], object] = lambda _: None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """One safetensors file. `advance` gets the bytes of each piece."""
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)  # which keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    ends = [0]
    for tensor in tensors:
        ends.append(ends[-1] + tensor.nbytes)
        header[tensor.name] = {"dtype": _CODES[str(tensor.dtype)], "shape": tensor.shape, "data_offsets": ends[-2:]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            written = 0
            for piece in tensor.pieces():
                data = piece.detach().to("cpu", tensor.dtype).contiguous().view(-1)
                written += stream.write(data.view(torch.uint8).numpy().data) if len(data) else 0
                advance(data.nbytes)
            if written != tensor.nbytes:
                raise ValueError(f"{tensor.name} came to {written} bytes, and not those of {list(tensor.shape)}")


def write_shards(
    folder: Path,
    tensors: Iterable[Pending],
    max_bytes: int = 5 * 10**9,
    advance: Callable[[int], object] = lambda _: None,
) -> None:
    """Under transformers' names, with an index if there are several. A larger tensor gets a shard of its own."""
    named = {tensor.name: tensor for tensor in tensors}
    split = split_state_dict_into_shards_factory(
        named,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(folder / file, [named[name] for name in names], advance)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
