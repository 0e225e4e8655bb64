"""The tensors of a model's files, whether safetensors or GGUF."""

from functools import partial
from typing import Any

from kt_kernel.checkpoint._hub import fetch, gguf_advice
from kt_kernel.checkpoint._quantised import Scheme
from kt_kernel.checkpoint._schemes import scheme_of
from kt_kernel.checkpoint._shards import NoWeightsError, Shards
from kt_kernel.checkpoint.gguf._checkpoint import GgufScheme
from kt_kernel.checkpoint.gguf._file import is_gguf
from kt_kernel.models.gguf._model import open_gguf
from kt_kernel.ops._layout import Layout


def open_checkpoint(
    name: str, hub: dict[str, Any], declared: Any, skeleton: Any, layouts: dict[str, Layout]
) -> tuple[Shards, Scheme]:
    """`declared` is the config's `quantization_config`. This downloads the weights of a model on the Hub."""
    if is_gguf(name):
        return open_gguf(name, skeleton, layouts), GgufScheme()
    try:
        shards = Shards.open(name, partial(fetch, name, hub=hub))
    except NoWeightsError as error:
        raise FileNotFoundError(f"{error}{gguf_advice(name, hub)}") from None
    return shards, scheme_of(declared, shards)
