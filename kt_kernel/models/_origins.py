"""Says where a layer's weights come from, exactly enough that a packed file of other weights is never taken."""

import os
from typing import NamedTuple

import torch
import xxhash
from torch import nn

from kt_kernel.checkpoint._experts import StoredExperts
from kt_kernel.checkpoint._hub_names import origin_in_cache
from kt_kernel.ops._layout import Layout


class Origin(NamedTuple):
    """See `map_or_pack`."""

    name: object
    source: object
    model: str


def _label(name: str) -> str:
    """The repository on the Hub, or else the folder or file."""
    if not os.path.exists(name):
        return name
    path = os.path.abspath(name)
    cached = origin_in_cache(os.path.join(path, "config.json") if os.path.isdir(path) else path)
    return cached[0] if cached else path


def origin_of_stored(name: str, stored: StoredExperts) -> Origin:
    """Reading a checkpoint to hash it would cost what the cache saves. Every write moves a file's ctime instead."""
    tensors = stored.tensors
    files = {file: file.resolve() for file in sorted({tensor.file for tensor in tensors})}
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in (file.stat() for file in files.values())]
    places = [(tensor.name, tensor.dtype_code, tensor.shape, tensor.offset) for tensor in tensors]
    cuts = [(one.slot, one.projection, one.index, one.transposed, str(one.rows)) for one in stored.matrices]
    formats = sorted({repr(one.weight_format) for one in stored.matrices})
    first = [str(files[tensors[0].file]), tensors[0].name, cuts[0]]
    return Origin(first, [stamps, places, cuts, formats], _label(name))


def origin_of_module(stock: nn.Module, layout: Layout) -> Origin:
    content = xxhash.xxh3_128()
    for name in layout.shapes:
        for matrix in stock.get_parameter(name).detach():
            content.update(matrix.cpu().contiguous().view(torch.uint8).numpy())
    dtype = str(stock.get_parameter("down_proj").dtype)
    return Origin([content.hexdigest(), dtype, repr(layout)], None, "(a model in memory)")
