"""Where a checkpoint's files are, and what its tensors are called in the model. transformers has the rules."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub.errors import EntryNotFoundError
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def fetch(name_or_folder: str, file: str, hub_options: dict[str, Any]) -> Path | None:
    """The local path of one file of a folder or a Hub repository, or None if there is no such file."""
    if unknown := sorted(hub_options.keys() - set(HUB_OPTIONS)):
        raise TypeError(f"these options are not supported with offloaded experts: {', '.join(unknown)}")
    if name_or_folder.startswith(("/", ".", "~")) and not os.path.isdir(name_or_folder):
        raise FileNotFoundError(f"there is no folder {name_or_folder}")
    if os.path.isdir(name_or_folder):
        path = Path(name_or_folder, hub_options.get("subfolder") or "", file)
        return path if path.is_file() else None
    try:
        return Path(cached_file(name_or_folder, file, **hub_options) or "")
    except OSError as error:
        if isinstance(error.__cause__, EntryNotFoundError):
            return None
        raise


class ModelNames:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        self._rules = rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._known = {name.replace(".base_layer", ""): True for name in model.state_dict()}

    @property
    def used_rules(self) -> list[Any]:
        """Those that any name has needed so far. Undoing just these gives the checkpoint's names again."""
        return [rule for rule in self._rules if rule.was_used()]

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
