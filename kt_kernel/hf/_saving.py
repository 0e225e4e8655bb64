"""`save_pretrained` for a model with offloaded experts: an ordinary checkpoint, unpacked one layer at a time."""

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from kt_kernel.base._files import staged_folder
from kt_kernel.formats._shards import INDEX_FILE, Shards
from kt_kernel.hf._experts import OffloadedExperts, offloaded_modules
from kt_kernel.hf._names import Publisher, publisher

_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def save_experts_too(module: nn.Module) -> None:
    """Left alone, transformers would write the empty placeholders."""
    if isinstance(module, PreTrainedModel):
        vars(module)["save_pretrained"] = partial(_save_pretrained, module)


def _layers(model: Any) -> list[dict[str, OffloadedExperts]]:
    """Modules by decoder layer, since a checkpoint may store two of one layer as one list. Tied ones appear once."""
    layers: dict[str, dict[str, OffloadedExperts]] = {}
    for name, experts in offloaded_modules(model).items():
        if f"{name}.down_proj" not in model.all_tied_weights_keys:
            layers.setdefault(re.sub(r"(\.\d+)\.\D*$", r"\1", name), {})[name] = experts
    return list(layers.values())


def _write_experts(layer: dict[str, OffloadedExperts], publish: Publisher, file: Path) -> None:
    tensors = {f"{name}.{key}": tensor for name, experts in layer.items() for key, tensor in experts.unpack().items()}
    save_file({name: tensor.contiguous() for name, tensor in publish(tensors).items()}, file, {"format": "pt"})


def _number_shards(stage: Path) -> None:
    """Gives the files transformers' names and an index."""
    files = sorted(stage.glob("*.safetensors"))
    files = [file.rename(stage / f"model-{i:05}-of-{len(files):05}.safetensors") for i, file in enumerate(files, 1)]
    tensors = Shards(files).tensors
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: tensor.file.name for name, tensor in tensors.items()},
    }
    (stage / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    **kwargs: Any,
) -> None:
    for option in ("push_to_hub", "variant", "distributed_checkpoint"):
        if kwargs.get(option):
            raise NotImplementedError(f"save_pretrained({option}=...) is not supported with offloaded experts")
    if hasattr(model, "peft_config"):
        raise ValueError("this model has adapters: save the PEFT model, or the result of its merge_and_unload()")
    if not model.should_save_on_this_rank(is_main_process):
        return
    modules = offloaded_modules(model)
    placeholders = {f"{name}.{key}" for name, experts in modules.items() for key in experts.layout.parameters}
    state_dict = model.state_dict() if state_dict is None else state_dict
    publish: Publisher = publisher(model) if kwargs.get("save_original_format", True) else dict
    with staged_folder(save_directory, _WEIGHT_FILES) as stage:
        dense = {name: tensor for name, tensor in state_dict.items() if name not in placeholders}
        type(model).save_pretrained(model, stage, state_dict=dense, **kwargs)
        for number, layer in enumerate(_layers(model)):
            _write_experts(layer, publish, stage / f"routed-{number:05}.safetensors")
        _number_shards(stage)
