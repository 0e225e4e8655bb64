"""A folder or a repository on the Hub, with its weights in one safetensors file or in the shards of an index."""

from functools import cached_property
from pathlib import Path
from typing import Any

from kt_kernel.base._json import read_object
from kt_kernel.checkpoint._checkpoint import CONFIG_FILE, Checkpoint, StoredModel
from kt_kernel.checkpoint._hub import Hub, fetch, gguf_advice, pinned, require_file
from kt_kernel.checkpoint._schemes import scheme_of
from kt_kernel.checkpoint._shards import INDEX_FILE, SINGLE_FILE, StoredTensor, tensors_of


def _read_index(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    if not (file_of := read_object(index).get("weight_map")) or not isinstance(file_of, dict):
        raise ValueError(f"{index} is not an index of shards: it has no readable weight_map")
    for name, file in file_of.items():
        if not isinstance(file, str) or not file.isprintable() or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} places {name} in {file!r}, which is not a file of the checkpoint")
    return file_of


class SafetensorsCheckpoint(Checkpoint):
    single_file = SINGLE_FILE

    @cached_property
    def hub(self) -> Hub:
        return pinned(self.name, CONFIG_FILE, self._hub)

    def small_file(self, file: str, needed: bool = False) -> Path | None:
        return fetch(self.name, file, self.hub, needed)

    def read_json(self, file: str, needed: bool = False) -> dict[str, Any] | None:
        path = require_file(self.name, file, self.hub) if needed else self.small_file(file)
        return read_object(path) if path else None

    def files(self) -> tuple[Path, set[str]]:
        folder = require_file(self.name, CONFIG_FILE, self.hub).parent
        names = {file for file in (CONFIG_FILE, SINGLE_FILE, INDEX_FILE) if (folder / file).is_file()}
        if INDEX_FILE in names and SINGLE_FILE not in names:
            names.update(_read_index(folder / INDEX_FILE).values())
        return folder, names

    def _tensors(self) -> dict[str, StoredTensor]:
        if single := self.small_file(self.single_file):
            return tensors_of(single)
        if (index := self.small_file(INDEX_FILE, needed=True)) is None:
            advice = gguf_advice(self.name, self.hub)
            raise FileNotFoundError(f"{self.name} has neither {SINGLE_FILE} nor {INDEX_FILE}{advice}")
        file_of, shards = _read_index(index), {}
        for file, example in sorted({file: name for name, file in file_of.items()}.items()):
            if (path := self.small_file(file, needed=True)) is None:
                raise FileNotFoundError(f"{self.name} lacks the shard {file}, which holds {example}")
            shards[file] = tensors_of(path)
        tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
        for name, file in file_of.items():
            if name not in tensors:
                raise ValueError(f"{file} in {self.name} lacks {name}, which the index places there")
            tensors[name] = shards[file].get(name, tensors[name])  # Two shards may both hold it.
        return tensors

    def stored(self, names: object = None, layouts: object = None, quantisation: object = None) -> StoredModel:
        """Its tensors have their published names already, so it needs no model."""
        tensors, settings = self._tensors(), self.read_json(CONFIG_FILE) or {}
        text = settings.get("text_config") or {}
        quantisation = quantisation or settings.get("quantization_config") or text.get("quantization_config")
        return StoredModel(self.name, self.hub, settings, tensors, scheme_of(quantisation, tensors, self.read_json))
