"""What a checkpoint's `quantization_config` says that its quantised tensors may be."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kt_kernel.formats._shards import Shards

# More than any matrix has, so a group of this size spans its dimension.
WHOLE = 1 << 17


@dataclass(frozen=True)
class Encoding:
    """A code of `_formats.py`, and the rows and columns of an `[out, in]` matrix that share a scale."""

    code: str
    rows: int = 1
    columns: int = WHOLE
    zero_points: bool = False


Scheme = tuple[Encoding, ...]

_MXFP4 = Encoding("mxfp4", columns=32)
_COMPRESSED_CODES = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4", ("float", 4): "mxfp4"}
_COMPRESSED_FORMATS = (
    "pack-quantized", "naive-quantized", "int-quantized", "float-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
    "mixed-precision", "dense",
)  # fmt: skip


class _UnknownError(Exception):
    pass


def _compressed_encoding(weights: Mapping[str, Any]) -> Encoding:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    code, zero_points = _COMPRESSED_CODES.get((kind, bits)), not weights.get("symmetric", True)
    if code is None or (zero_points and code != "int4"):
        raise _UnknownError(f"{'asymmetric ' * zero_points}{bits}-bit {kind} weights")
    size: Any = weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    groups = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, size)}
    group = weights.get("block_structure") if strategy == "block" else groups.get(strategy)
    if group is None:
        raise _UnknownError(f"the strategy {strategy!r}")
    rows, columns = group
    return Encoding(code, rows, columns, zero_points)


def _compressed_tensors(config: Mapping[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise _UnknownError("rotated weights (transform_config)")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _UnknownError("sparse storage (sparsity_config)")
    groups = list(config["config_groups"].values())
    for part in (config, *groups):
        if (part.get("format") or "dense") not in _COMPRESSED_FORMATS:
            raise _UnknownError(f"the format {part['format']!r}")
    return tuple(_compressed_encoding(group["weights"]) for group in groups if group.get("weights"))


def _encodings(config: Mapping[str, Any]) -> Scheme:
    method = config.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors(config)
    if method == "mxfp4":
        return (_MXFP4,)
    if method != "fp8":
        raise _UnknownError(f"the method {method!r}")
    rows, columns = config.get("weight_block_size") or (128, 128)
    # Beside the blocks there may be a scale for a tensor or a row, and DeepSeek-V4's experts are FP4.
    return Encoding("fp8", rows, columns), Encoding("fp8"), Encoding("fp8", WHOLE), _MXFP4


def scheme_of(config: Any, shards: Shards) -> Scheme:
    """`config` is a `quantization_config`, or None. The scheme is empty if nothing is quantised."""
    if not config:
        return ()
    try:
        scheme = _encodings(config if isinstance(config, Mapping) else config.to_dict())
        for encoding in scheme:
            if encoding.rows < 1 or encoding.columns < 1 or encoding.columns % 8:
                raise _UnknownError(f"groups of {encoding.rows} x {encoding.columns} weights")
        return scheme
    except _UnknownError as error:
        cause = str(error)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"a malformed quantization_config ({error!r})"
    plain = ("F64", "F32", "F16", "BF16", "I64", "BOOL")
    example = min(
        shards.tensors.values(), key=lambda tensor: (tensor.dtype_code in plain, "experts" not in tensor.name)
    )
    raise ValueError(
        f"{example} cannot be read: the checkpoint is quantised with {cause}. "
        "Known are fp8, mxfp4, and compressed-tensors with FP8, INT8, INT4 or MXFP4 weights"
    )
