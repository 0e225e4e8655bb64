"""How a linear layer's weight gets from its file into memory."""

from dataclasses import replace
from functools import partial

from kt_kernel.base._blocks import READ_BYTES
from kt_kernel.checkpoint._experts import naming
from kt_kernel.checkpoint._quantised import Decoded, Quantised
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.ops._plain import PlainMatrix
from kt_kernel.ops._store import PackedLinear
from kt_kernel.weights._supply import Piece


def codes_of(tensor: StoredTensor) -> Quantised | None:
    """None unless a packed format holds the tensor's codes as they are."""
    return tensor.source if isinstance(tensor, Decoded) and tensor.source.format_of(slice(None)).quantised else None


def code_pieces(codes: Quantised, packed: PackedLinear) -> list[Piece]:
    store = codes.storer(None, slice(None), packed, 0, "linear")
    assert store, "the layer has the format of its codes"
    return [Piece(0, codes.extents(), naming(codes)(store))]


def value_pieces(tensor: StoredTensor, matrix: PlainMatrix) -> list[Piece]:
    """A safetensors file's own floats come a few rows at a time. Anything else is decoded whole."""

    def store(part: StoredTensor, first: int) -> None:
        matrix.values[first : first + part.shape[0]] = part.read()

    parts = {0: tensor}
    if type(tensor) is StoredTensor:
        (rows, columns), size = tensor.shape, tensor.nbytes // tensor.shape[0]
        for first in range(0, rows, step := -(-READ_BYTES // size)):
            count = min(step, rows - first)
            parts[first] = replace(
                tensor, shape=(count, columns), offset=tensor.offset + first * size, nbytes=count * size
            )
    return [Piece(0, part.extents(), partial(store, part, first)) for first, part in parts.items()]
