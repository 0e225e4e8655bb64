"""Reads a model's config so that it leads to transformers' own class, wherever there is one.

DeepSeek and Kimi publish code beside their weights, with a module for each expert, and Kimi-K2 a `model_type` that
transformers does not know. Both are DeepSeek-V3 to transformers, whose class has the experts interface.
"""

import re
import warnings
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig

from kt_kernel.formats.gguf._file import is_gguf
from kt_kernel.hf.gguf._model import read_gguf_config

_SAME_AS = {"kimi_k2": "deepseek_v3"}
_SAYS_MOE = re.compile(r"expert|(?<![a-z])moe(?![a-z])")


def mentions_experts(settings: dict[str, Any]) -> bool:
    return any(
        mentions_experts(value) if isinstance(value, dict) else value and _SAYS_MOE.search(str(key))
        for key, value in settings.items()
    )


def _spelling(class_name: str) -> str:
    return class_name.replace("_", "").lower()


def _is_model_code(auto_class: str) -> bool:
    return auto_class == "AutoConfig" or auto_class.startswith("AutoModel")


def native_settings(settings: dict[str, Any]) -> dict[str, Any] | None:
    """A MoE's config.json without its pointers to model code. None if it has none, or if that code is another model."""
    own_type, code = settings.get("model_type", ""), settings.get("auto_map") or {}
    model_type = _SAME_AS.get(own_type, own_type)
    if (model_type == own_type and not any(map(_is_model_code, code))) or not mentions_experts(settings):
        return None
    known = {_spelling(name): name for name in dir(transformers)}
    classes = [known.get(_spelling(name)) for name in settings.get("architectures") or ()]
    if model_type not in transformers.CONFIG_MAPPING or None in classes:
        return None
    native = {key: value for key, value in settings.items() if key != "auto_map"} | {"model_type": model_type}
    if others := {auto_class: place for auto_class, place in code.items() if not _is_model_code(auto_class)}:
        native["auto_map"] = others
    return native | ({"architectures": classes} if classes else {})


def _native_config(settings: dict[str, Any], trust_remote_code: Any, **overrides: Any) -> Any:
    if trust_remote_code:
        instead = f"transformers' own {settings['model_type']} model has experts that kt-moe can take"
        warnings.warn(f"the checkpoint's model code is not run, despite trust_remote_code: {instead}", stacklevel=4)
    return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings, **overrides)


def as_native(config: PreTrainedConfig, trust_remote_code: Any) -> PreTrainedConfig:
    """Of a config that the caller has read, perhaps with the checkpoint's own class."""
    settings = native_settings(config.to_dict())
    return config if settings is None else _native_config(settings, trust_remote_code)


def read_config(reader: Any, name: Any, hub: dict[str, Any], hf_kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the overrides among `hf_kwargs`, and the rest of those. `hub` may hold `trust_remote_code`."""
    dtypes = {key: value for key, value in hf_kwargs.items() if key in ("dtype", "torch_dtype")}
    others = {key: value for key, value in hf_kwargs.items() if key not in dtypes} | {"return_unused_kwargs": True}
    place = {option: value for option, value in hub.items() if option != "trust_remote_code"}
    if is_gguf(name):
        config, unused = read_gguf_config(name, **others)
    elif reader is AutoConfig and (settings := native_settings(PreTrainedConfig.get_config_dict(name, **place)[0])):
        config, unused = _native_config(settings, hub.get("trust_remote_code"), name_or_path=name, **others)
    else:
        config, unused = reader.from_pretrained(name, **hub, **others)
    unused.pop("name_or_path", None)
    return config, unused | dtypes
