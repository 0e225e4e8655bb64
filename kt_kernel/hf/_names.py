"""Where a checkpoint's files are, and what its tensors are called in the model. transformers has the rules."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.utils import cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def fetch(name_or_folder: str, file: str, hub_options: dict[str, Any]) -> Path | None:
    """The local path of one file of a folder or a Hub repository, or None if there is no such file."""
    if unknown := sorted(hub_options.keys() - set(HUB_OPTIONS)):
        raise TypeError(f"these options are not supported with offloaded experts: {', '.join(unknown)}")
    if name_or_folder.startswith(("/", ".", "~")) and not os.path.isdir(name_or_folder):
        raise FileNotFoundError(f"there is no folder {name_or_folder}")
    path = cached_file(name_or_folder, file, _raise_exceptions_for_missing_entries=False, **hub_options)
    return None if path is None else Path(path)


class ModelNames:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._known = {name.replace(".base_layer", ""): True for name in model.state_dict()}

    def __call__(self, checkpoint_name: str) -> list[str]:
        """The model's tensors that this one goes into: none, one, or several where transformers splits it."""
        name, pattern = rename_source_key(checkpoint_name, self._renamings, self._converters, self._prefix, self._known)
        if name not in self._known:
            name, pattern = rename_source_key(checkpoint_name, [], [], self._prefix, self._known)
        if name not in self._known:
            return []
        for converter in self._converters:
            if pattern in converter.source_patterns:
                return [name.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
        return [name]


Publisher = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def publisher(model: Any) -> Publisher:
    """Gives tensors of `model` the names and the layout of the family's checkpoints."""
    with torch.device("meta"):  # some rules look up a parameter's shape, which our placeholders do not have
        stock = type(model)(copy.deepcopy(model.config))
    stock._weight_conversions = getattr(model, "_weight_conversions", None)
    return partial(revert_weight_conversion, stock)
