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
from transformers.core_model_loading import revert_weight_conversion

from kt_kernel.base._files import staged_folder
from kt_kernel.distributed._ranks import is_initialised, rank_and_world_size
from kt_kernel.formats._shards import INDEX_FILE, Shards
from kt_kernel.hf._targets import has_adapters
from kt_kernel.ops._packed_tensor import PackedStack

_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def save_experts_too(module: nn.Module) -> None:
    """Left alone, transformers would unpack every layer before it writes the first."""
    if isinstance(module, PreTrainedModel):
        vars(module)["save_pretrained"] = partial(_save_pretrained, module)


def _by_layer(stacks: dict[str, PackedStack]) -> list[dict[str, PackedStack]]:
    """By decoder layer, since a checkpoint may store two modules of one layer as one list."""
    layers: dict[str, dict[str, PackedStack]] = {}
    for name, stack in stacks.items():
        layers.setdefault(re.sub(r"(\.\d+)\.\D*$", r"\1", name), {})[name] = stack
    return list(layers.values())


def _write_experts(model: Any, layer: dict[str, PackedStack], original_format: bool, file: Path) -> None:
    tensors = {name: stack.unpack_to("cpu") for name, stack in layer.items()}
    tensors = revert_weight_conversion(model, tensors) if original_format else tensors
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})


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
    if has_adapters(model):
        raise ValueError("this model has adapters: save the PEFT model, or the result of its merge_and_unload()")
    if not is_main_process or (is_initialised() and rank_and_world_size()[0]):
        return
    state_dict = model.state_dict() if state_dict is None else state_dict
    stacks = {name: tensor for name, tensor in state_dict.items() if isinstance(tensor, PackedStack)}
    dense = {name: tensor for name, tensor in state_dict.items() if name not in stacks}
    stacks = {name: stack for name, stack in stacks.items() if name not in model.all_tied_weights_keys}
    with staged_folder(save_directory, _WEIGHT_FILES) as stage:
        type(model).save_pretrained(model, stage, state_dict=dense, **kwargs)
        for number, layer in enumerate(_by_layer(stacks)):
            file = stage / f"routed-{number:05}.safetensors"
            _write_experts(model, layer, kwargs.get("save_original_format", True), file)
        _number_shards(stage)
