"""Chooses the reader by what a checkpoint declares."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from kt_kernel.base._json import read_object
from kt_kernel.checkpoint._quantised import Scheme, UnknownSchemeError
from kt_kernel.checkpoint._shards import Shards
from kt_kernel.checkpoint.schemes._awq import Awq
from kt_kernel.checkpoint.schemes._compressed_tensors import CompressedTensors
from kt_kernel.checkpoint.schemes._fp8 import Fp8
from kt_kernel.checkpoint.schemes._gptq import Gptq
from kt_kernel.checkpoint.schemes._modelopt import CONFIG_FILE, ModelOpt
from kt_kernel.checkpoint.schemes._mxfp4 import Mxfp4

_READERS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def _reader(config: Any, shards: Shards) -> Scheme:
    if not config:
        has_scales = any(name.endswith("weight_scale") for name in shards.tensors)
        file = shards.fetch(CONFIG_FILE) if has_scales else None
        return Scheme() if file is None else ModelOpt(read_object(file))
    config = config if isinstance(config, Mapping) else config.to_dict()
    method = config.get("quant_method") or ("modelopt" if {"quant_algo", "quantization"} & config.keys() else None)
    if method not in _READERS:
        raise UnknownSchemeError(f"the method {method!r}")
    return _READERS[method](config)


def scheme_of(config: Any, shards: Shards) -> Scheme:
    """`config` is a `quantization_config`, or None."""
    try:
        return _reader(config, shards)
    except UnknownSchemeError as error:
        cause = str(error)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        cause = f"a malformed quantization_config ({type(error).__name__}: {error})"
    plain = ("F64", "F32", "F16", "BF16", "I64", "BOOL")
    example = min(
        shards.tensors.values(), key=lambda tensor: (tensor.dtype_code in plain, "experts" not in tensor.name)
    )
    raise ValueError(
        f"{example} cannot be read: the checkpoint is quantised with {cause}. The methods known are "
        f"{', '.join(_READERS)}; docs/formats.md has their variants"
    )
