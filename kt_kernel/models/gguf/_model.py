"""The config and the tensors of the checkpoint that a GGUF file was converted from."""

import re
from typing import Any

import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kt_kernel.checkpoint._checkpoint import find_blocks
from kt_kernel.checkpoint._shards import Shards, StoredTensor
from kt_kernel.checkpoint.gguf._checkpoint import dense_view, expert_tensor, experts_view
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._prediction import prediction_views
from kt_kernel.checkpoint.gguf._settings import settings_of, special_ids
from kt_kernel.checkpoint.gguf._types import packed_format
from kt_kernel.models._names import ModelNames
from kt_kernel.ops._formats import LayerFormat, layer_format
from kt_kernel.ops._layout import Layout

# Each key after `general.sampling.`, with its name in a generation config and its type. transformers does not act on
# those from `penalty_last_n` on. They are kept for llama.cpp's converter, which reads them from there.
_SAMPLING = {
    "temp": ("temperature", float), "top_k": ("top_k", int), "top_p": ("top_p", float), "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float), "penalty_last_n": ("penalty_last_n", int),
    "sequence": ("sequence", str), "xtc_probability": ("xtc_probability", float),
    "xtc_threshold": ("xtc_threshold", float), "mirostat": ("mirostat", int), "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
}  # fmt: skip


def has_experts(path: str) -> bool:
    return any(name.endswith("_exps.weight") for name in GgufFile(path).tensors)


def read_gguf_config(path: str, **overrides: Any) -> Any:
    """`overrides` are those of `PreTrainedConfig.from_dict`."""
    settings = settings_of(GgufFile(path))
    model_type = settings["model_type"]
    settings["name_or_path"] = path
    settings["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(settings, **overrides)
    except Exception as error:  # Configs check themselves, with exceptions of many kinds.
        raise ValueError(f"the settings of {path} are not those of a {model_type} model: {error}") from error


def read_gguf_generation_config(path: str) -> transformers.GenerationConfig:
    """The file's sampling settings, and every token at which llama.cpp stops."""
    file = GgufFile(path)
    found = {name: file.get(f"general.sampling.{key}", kind, None) for key, (name, kind) in _SAMPLING.items()}
    sampling = {name: value for name, value in found.items() if value is not None}
    if "top_k" in sampling:
        sampling["top_k"] = max(sampling["top_k"], 0)  # llama.cpp also takes a negative number for no limit.
    if sampling.get("temperature", 1) <= 0:  # This means the likeliest token, which no filter would remove.
        filters = ("temperature", "top_k", "top_p", "min_p")
        sampling = {name: value for name, value in sampling.items() if name not in filters} | {"do_sample": False}
    elif sampling:
        sampling["do_sample"] = True
    return transformers.GenerationConfig(**special_ids(file), **sampling)


def _layer_of(name: str) -> int | None:
    match = re.search(r"(?:^|\.)(?:layers|blk)\.(\d+)\.", name)
    return int(match[1]) if match else None


def _experts_by_layer(layouts: dict[str, Layout]) -> dict[Any, Layout]:
    return {_layer_of(module): layout for module, layout in layouts.items()}


def expert_formats(file: GgufFile, layouts: dict[str, Layout]) -> dict[str, LayerFormat]:
    """What holds each module's experts as the file has them. Their tensors are checked."""
    formats = {}
    for module, (layer, layout) in zip(layouts, _experts_by_layer(layouts).items(), strict=True):
        tensors = [expert_tensor(file, layer, layout, projection, False) for projection in ("gate", "up", "down")]
        formats[module] = layer_format(*(packed_format(tensor.dtype_code) for tensor in tensors))
    return formats


def _require_all_used(file: GgufFile, used: set[str], config: Any) -> None:
    """But for layers that predict further tokens, or that the config was told to leave out, and a replaced head."""
    stated = file.get(f"{file.get('general.architecture', str)}.block_count", int)
    for name, tensor in file.tensors.items():
        is_left_out = config.num_hidden_layers <= (_layer_of(name) or 0) < stated
        if name not in used and name != "output.weight" and not is_left_out:
            raise ValueError(f"{tensor} has no place in transformers' {config.model_type} model")


def open_gguf(path: str, skeleton: Any, layouts: dict[str, Layout]) -> Shards:
    """The tensors of `skeleton`, which is on `meta`, under their published names. Only headers are read."""
    file, config, names = GgufFile(path), skeleton.config, ModelNames(skeleton)
    expert_formats(file, layouts)  # Sizes that the tensors contradict end here, before anything grows with them.
    tied = skeleton.all_tied_weights_keys
    own = {name: tensor for name, tensor in skeleton.state_dict().items() if name not in tied}
    shards = Shards([], str(file))
    for name, tensor in revert_weight_conversion(skeleton, own).items():
        shards.tensors[name] = StoredTensor(file.path, name, "BF16", (*tensor.shape,), 0, 0)

    views = {}
    by_layer = _experts_by_layer(layouts)
    for block in find_blocks(shards):
        layer = _layer_of(f"{block.name}.")
        if block.name.endswith("shared_mlp") or layer is None:
            continue
        for (expert, role), stored in block.stored.items():
            for tensor in stored.tensors.values():
                views[tensor.name] = experts_view(file, layer, by_layer[layer], tensor, expert, role)
    for name, tensor in shards.tensors.items():
        if name not in views and (view := dense_view(file, config, names(name)[0], name, tensor.shape)):
            views[name] = view
    _require_all_used(file, {source.name for view in views.values() for source in view.sources}, config)
    shapes = {name: tensor.shape for name, tensor in own.items()}
    shards.tensors = {**views, **prediction_views(file, config, shapes, by_layer)}
    return shards
