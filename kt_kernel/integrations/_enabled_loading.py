"""What transformers' `from_pretrained` does after `enable`."""

import copy
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from kt_kernel.adapters._files import holds_lora
from kt_kernel.checkpoint._checkpoint import Checkpoint
from kt_kernel.checkpoint._hub import HUB_OPTIONS
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.checkpoint._shards import INDEX_FILE, SINGLE_FILE
from kt_kernel.integrations._connecting import connect
from kt_kernel.integrations._notice import announce
from kt_kernel.integrations._pretrained import add_own_adapter, base_and_adapter
from kt_kernel.models._configs import blaming_config, mentions_experts, read_config
from kt_kernel.models._loading import dense_dtype, load
from kt_kernel.models._offload import offload
from kt_kernel.models._options import Options
from kt_kernel.models._quiet import errors_only
from kt_kernel.models._recognition import find_experts


def _obstacle(skeleton: PreTrainedModel) -> str | None:
    """Why the model's experts must stay in PyTorch, or None if we can take them."""
    findings = find_experts(skeleton)
    if any(finding.layout for finding in findings):
        return next((finding.reason for finding in findings if finding.on_interface and not finding.layout), None)
    return findings[0].reason if findings else "it has no module that transformers calls experts"


def _gguf_config(checkpoint: Checkpoint, given: PreTrainedConfig) -> PreTrainedConfig:
    """transformers reads only some of a file's settings. This is our reading, with the caller's changes."""
    path, config = checkpoint.name, read_config(checkpoint)[0]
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
    cls: type[PreTrainedModel],
    pretrained_model_name_or_path: str | os.PathLike[str] | None,
    *args: Any,
    **kwargs: Any,
) -> object:
    def as_stock() -> Any:
        return stock(cls, pretrained_model_name_or_path, *args, **kwargs)

    def build(config: PreTrainedConfig) -> PreTrainedModel:
        with torch.device("meta"):
            return cls(copy.deepcopy(config))

    if pretrained_model_name_or_path is None:  # as from our own loader
        return as_stock()
    rest = dict(kwargs)
    hub = {option: value for option in HUB_OPTIONS if (value := rest.pop(option, None))}
    trust = rest.pop("trust_remote_code", None)
    base = open_checkpoint(pretrained_model_name_or_path, hub, gguf_file := rest.pop("gguf_file", None))
    if gguf_file and base.gguf and not any(name.endswith("_exps.weight") for name in base.gguf.tensors):
        return as_stock()
    # The Auto classes have looked for an adapter already, and may have gone on to its base.
    of_adapter = dict(rest.pop("adapter_kwargs", None) or {})
    adapter_name, adapter_folder = rest.pop("adapter_name", "default"), of_adapter.pop("_adapter_model_path", None)
    config = rest.pop("config", None)
    try:
        base, adapter = base_and_adapter(base, has_config=bool(adapter_folder))
        if not isinstance(config, PreTrainedConfig):
            source = open_checkpoint(config, base.hub) if config else base
            config, rest = read_config(source, cls.config_class, trust, **rest)
        elif gguf_file:
            config = _gguf_config(base, config)
    except (OSError, AttributeError):  # transformers has other places to look.
        if isinstance(config, PreTrainedConfig) and mentions_experts(config.to_dict()):
            raise
        return as_stock()
    if not mentions_experts(config.to_dict()):
        return as_stock()
    if adapter_folder and not adapter:
        adapter = open_checkpoint(adapter_folder, {option: of_adapter.get(option) for option in HUB_OPTIONS})

    with blaming_config(base.name), errors_only():
        obstacle = _obstacle(build(config))
    if adapter and not holds_lora(adapter.name, adapter.hub):
        obstacle = "it comes with an adapter that is not a LoRA"
    is_plain = not (args or rest.get("variant") or rest.get("use_safetensors") is False)
    streams = base.gguf or (is_plain and (base.small_file(SINGLE_FILE) or base.small_file(INDEX_FILE)))
    if adapter and not streams:
        obstacle = "only transformers can read its files, and it would put their adapter on the unpacked experts"
    if obstacle:
        family = f"{config.model_type} in transformers {transformers.__version__}"
        warnings.warn(f"kt-moe leaves the experts of {family} in PyTorch: {obstacle}", stacklevel=4)
        return as_stock()
    if rest.pop("quantization_config", None) not in (None, getattr(config, "quantization_config", None)):
        raise ValueError("kt-moe takes no quantization_config: leave it out, and choose the experts' `weights`")

    options = Options(**settings, announces=True)
    if streams:
        result = load(base, config, build, options, rest, complete=False)
    else:  # only transformers can read these, so for a while the experts are in memory as it holds them
        if config.dtype == torch.float16:
            kwargs["dtype"] = dense_dtype(kwargs.pop("torch_dtype", kwargs.get("dtype")), config)
        result = as_stock()
        offload(result[0] if isinstance(result, tuple) else result, options)
    model = connect(result[0] if isinstance(result, tuple) else result)
    if adapter:
        add_own_adapter(model, adapter, adapter_name)
    announce(model, "their own weights require a gradient, as in stock")
    return result
