"""Says where a layer's weights come from, exactly enough that a packed file of other weights is never taken."""

from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

from kt_kernel.formats._checkpoint import Plan


class Origin(NamedTuple):
    """See `map_or_pack`."""

    name: Any
    source: Any


def origin_of_plan(steps: Plan) -> Origin:
    """Reading a checkpoint to hash it would cost what the cache saves. Every write moves a file's ctime instead."""
    tensors = [tensor for *_, source in steps for tensor in source.stored.tensors.values()]
    files = {file: file.resolve() for file in sorted({tensor.file for tensor in tensors})}
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in (file.stat() for file in files.values())]
    places = [(tensor.name, tensor.dtype_code, tensor.shape, tensor.offset) for tensor in tensors]
    cuts = [(slot, projection, source.index, source.transposed, str(source.rows)) for slot, projection, source in steps]
    formats = sorted({repr(source.weight_format) for *_, source in steps})
    return Origin([str(files[tensors[0].file]), tensors[0].name, cuts[0]], [stamps, places, cuts, formats])


def origin_of_module(stock: nn.Module, layout: Any) -> Origin:
    content = xxhash.xxh3_128()
    for name in layout.shapes:
        for matrix in stock.get_parameter(name).detach():
            content.update(matrix.cpu().contiguous().view(torch.uint8).numpy())
    return Origin([content.hexdigest(), str(stock.get_parameter("down_proj").dtype), repr(layout)], None)
