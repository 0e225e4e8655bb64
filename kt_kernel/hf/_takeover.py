"""What transformers' `from_pretrained` does after `enable`."""

import copy
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from kt_kernel.formats._shards import INDEX_FILE, SINGLE_FILE
from kt_kernel.hf._configs import mentions_experts, read_config
from kt_kernel.hf._loading import ADAPTER_CONFIG, load
from kt_kernel.hf._names import HUB_OPTIONS, fetch
from kt_kernel.hf._notice import announce
from kt_kernel.hf._offload import offload
from kt_kernel.hf._options import Options
from kt_kernel.hf._survey import survey
from kt_kernel.hf.gguf._model import has_experts, locate, read_gguf_config


def _obstacle(skeleton: Any) -> str | None:
    """Why the model's experts must stay in PyTorch, or None if we can take them."""
    findings = survey(skeleton)
    if any(finding.layout for finding in findings):
        return next((finding.reason for finding in findings if finding.on_interface and not finding.layout), None)
    return findings[0].reason if findings else "it has no module that transformers calls experts"


def _gguf_config(path: str, given: PreTrainedConfig) -> PreTrainedConfig:
    """transformers reads only some of a file's settings. This is our reading, with the caller's changes."""
    config = read_gguf_config(path)
    if type(config) is not type(given):
        raise ValueError(
            f"transformers takes {path} for a {given.model_type} model, and it is a {config.model_type} one: "
            "load it with kt_kernel.from_pretrained"
        )
    unchanged = vars(transformers.AutoConfig.from_pretrained(os.path.dirname(path), gguf_file=os.path.basename(path)))
    vars(config).update({key: value for key, value in vars(given).items() if value != unchanged.get(key)})
    config.name_or_path = path
    return config


def from_pretrained(
    stock: Callable[..., Any],
    settings: dict[str, Any],
    cls: Any,
    pretrained_model_name_or_path: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def as_stock() -> Any:
        return stock(cls, pretrained_model_name_or_path, *args, **kwargs)

    def build(config: Any) -> Any:
        with torch.device("meta"):
            return cls(copy.deepcopy(config))

    if pretrained_model_name_or_path is None:  # as from our own loader
        return as_stock()
    name, rest = os.fspath(pretrained_model_name_or_path), dict(kwargs)
    hub = {option: value for option in HUB_OPTIONS if (value := rest.pop(option, None))}
    trust = rest.pop("trust_remote_code", None)
    if gguf_file := rest.pop("gguf_file", None):
        name = locate(name, gguf_file, hub)
        if not has_experts(name):
            return as_stock()
    if not isinstance(config := rest.pop("config", None), PreTrainedConfig):
        try:
            config, rest = read_config(cls.config_class, config or name, hub | {"trust_remote_code": trust}, rest)
        except (OSError, AttributeError):  # transformers has other places to look, and better words for the fault
            return as_stock()
    elif gguf_file:
        config = _gguf_config(name, config)
    if not mentions_experts(config.to_dict()):
        return as_stock()

    obstacle = _obstacle(build(config))
    if set(rest.get("adapter_kwargs") or ()).difference(HUB_OPTIONS) or (
        not gguf_file and fetch(name, ADAPTER_CONFIG, hub)
    ):
        obstacle = "it comes with an adapter; load the base model, and then call PeftModel.from_pretrained"
    if obstacle:
        family = f"{config.model_type} in transformers {transformers.__version__}"
        warnings.warn(f"kt-moe leaves the experts of {family} in PyTorch: {obstacle}", stacklevel=4)
        return as_stock()
    if rest.pop("quantization_config", None) not in (None, getattr(config, "quantization_config", None)):
        raise ValueError("kt-moe takes no quantization_config: leave it out, and choose the experts' `weights`")

    options = Options(**settings, announces=True)
    is_plain = not (args or rest.get("variant") or rest.get("use_safetensors") is False)
    if gguf_file or (is_plain and (fetch(name, SINGLE_FILE, hub) or fetch(name, INDEX_FILE, hub))):
        result = load(name, config, build, options, hub, rest, complete=False)
    else:  # only transformers can read these, so for a while the experts are in memory as it holds them
        result = as_stock()
        offload(result[0] if isinstance(result, tuple) else result, options)
    announce(result[0] if isinstance(result, tuple) else result, "their own weights stay frozen")
    return result
