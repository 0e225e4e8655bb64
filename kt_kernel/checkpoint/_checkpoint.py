"""What can be asked of a checkpoint, whatever its files are. `open_checkpoint` gives one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kt_kernel.checkpoint._experts import StoredExperts, find_blocks, stored_experts
from kt_kernel.checkpoint._hub import Hub
from kt_kernel.checkpoint._quantised import Scheme
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.ops._layout import Layout

CONFIG_FILE = "config.json"


class Names(Protocol):
    """What a checkpoint needs to know of the model that it fills. `ModelNames` has it from transformers."""

    config: Any

    def __call__(self, checkpoint_name: str) -> list[str]: ...

    def shapes(self, published: bool) -> dict[str, tuple[int, ...]]: ...


@dataclass(frozen=True)
class StoredModel:
    """The tensors of a checkpoint under their published names, with its config.json as `settings`.

    It holds no values and no open file, so a model keeps it for as long as it lives.
    """

    origin: str
    hub: Hub
    settings: dict[str, Any]
    tensors: dict[str, StoredTensor]
    scheme: Scheme

    def __getstate__(self) -> dict[str, object]:
        """A pickle must not hold the user's token for the Hub, so a copy finds only the files beside its tensors."""
        return vars(self) | {"origin": os.path.abspath(next(iter(self.tensors.values())).file.parent), "hub": {}}

    def experts(
        self,
        names: Names,
        layouts: Mapping[str, Layout],
        owners: Mapping[str, str] | None = None,
        own: Callable[[Layout], range] = lambda layout: range(layout.num_experts),
    ) -> tuple[dict[str, StoredExperts], dict[str, StoredTensor]]:
        """The `own` experts of each module that owns its weights, and all the other tensors.

        `owners` gives, for each module in `layouts`, the one whose weights it has, by default itself.
        """
        owners = owners or {module: module for module in layouts}
        layers: dict[str, StoredExperts] = {}
        others = dict(self.tensors)
        for block in find_blocks(self.tensors, self.origin):
            homes = (name.rpartition(".")[0] for name in names(next(iter(block.stored.values())).name))
            first = 0  # ERNIE-VL keeps the experts of two modules in one list.
            for module in filter(layouts.__contains__, homes):
                ids = [first + expert for expert in own(layouts[module])]
                layers[owners[module]] = stored_experts(block, layouts[module], ids, self.scheme)
                first += layouts[module].num_experts
            if first and block.num_experts != first:
                raise ValueError(f"{block.name} in {self.origin} has {block.num_experts} experts, not {first}")
            for name in block.tensor_names if first else ():
                del others[name]
        for module in layouts:
            if owners[module] not in layers:
                raise ValueError(f"{self.origin} lacks the tensors of {module}")
        return layers, others


class Checkpoint(ABC):
    """Every kind answers as a folder of transformers would. Nothing is read or downloaded before it is asked for."""

    def __init__(self, name: str, hub: Hub) -> None:
        self.name, self._hub = name, hub

    @property
    def hub(self) -> Hub:
        """The options with which all its files come from one commit."""
        return self._hub

    @property
    def gguf(self) -> GgufFile | None:
        """For what only such a file has: a tokenizer, and llama.cpp's names and types."""
        return None

    def small_file(self, file: str, needed: bool = False) -> Path | None:
        """One that lies beside the weights, as `fetch` finds it."""
        return None

    @abstractmethod
    def read_json(self, file: str, needed: bool = False) -> dict[str, Any] | None:
        """The settings that such a file would hold, such as config.json, or None if there are none."""

    @abstractmethod
    def files(self) -> tuple[Path, set[str]]:
        """The folder, and the names of the files that make it this model and no other."""

    @abstractmethod
    def stored(self, names: Names, layouts: Mapping[str, Layout], quantisation: object = None) -> StoredModel:
        """Downloads the weights, and checks their headers. `quantisation` overrides its own `quantization_config`."""
