"""Chooses the reader by what a checkpoint declares."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from kt_kernel.checkpoint._quantised import Scheme, UnknownSchemeError
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.checkpoint.schemes._compressed_tensors import CompressedTensors
from kt_kernel.checkpoint.schemes._gptq import Awq, Gptq
from kt_kernel.checkpoint.schemes._modelopt import CONFIG_FILE, ModelOpt
from kt_kernel.checkpoint.schemes._scaled import WHOLE, Encoding, ScaledScheme

Tensors = Mapping[str, StoredTensor]
ReadJson = Callable[[str], Mapping[str, Any] | None]

_MXFP4 = Encoding("mxfp4", columns=32)


def _fp8(config: Mapping[str, Any]) -> Scheme:
    """The config has no word for a scale for each row or tensor, nor for DeepSeek-V4's FP4 experts."""
    rows, columns = config.get("weight_block_size") or (128, 128)
    return ScaledScheme(Encoding("fp8", rows, columns), Encoding("fp8"), Encoding("fp8", WHOLE), _MXFP4)


_READERS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": _fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": lambda config: ScaledScheme(_MXFP4),
}


def _reader(config: Any, tensors: Tensors, read_json: ReadJson) -> Scheme:
    if not config:
        has_scales = any(name.endswith("weight_scale") for name in tensors)
        settings = read_json(CONFIG_FILE) if has_scales else None
        return Scheme() if settings is None else ModelOpt(settings)
    config = config if isinstance(config, Mapping) else config.to_dict()
    method = config.get("quant_method") or ("modelopt" if {"quant_algo", "quantization"} & config.keys() else None)
    if method not in _READERS:
        raise UnknownSchemeError(f"the method {method!r}")
    return _READERS[method](config)


def scheme_of(config: object, tensors: Tensors, read_json: ReadJson) -> Scheme:
    """`config` is a `quantization_config`, or None. `read_json` gives the checkpoint's other settings."""
    try:
        return _reader(config, tensors, read_json)
    except UnknownSchemeError as error:
        cause = str(error)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        cause = f"a malformed quantization_config ({type(error).__name__}: {error})"
    plain = ("F64", "F32", "F16", "BF16", "I64", "BOOL")
    example = min(tensors.values(), key=lambda tensor: (tensor.dtype_code in plain, "experts" not in tensor.name))
    raise ValueError(
        f"{example} cannot be read: the checkpoint is quantised with {cause}. The methods known are "
        f"{', '.join(_READERS)}; docs/formats.md has their variants"
    )
