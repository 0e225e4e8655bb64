"""The base of a saved adapter, without its weights in memory."""

import copy
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from kt_kernel.adapters._files import holds_base, named_base
from kt_kernel.checkpoint._hub import locate
from kt_kernel.checkpoint._quantised import Scheme
from kt_kernel.checkpoint._shards import Shards
from kt_kernel.models._checkpoints import open_checkpoint
from kt_kernel.models._configs import blaming_config, read_config
from kt_kernel.models._experts import PackedLinearExperts, offloaded_modules
from kt_kernel.models._offload import install
from kt_kernel.models._options import Options
from kt_kernel.models._survey import meta_model, takeable


@dataclass(frozen=True)
class Base:
    """A GGUF file on the Hub is downloaded at once, and `name` becomes its path."""

    name: str
    revision: str | None = None

    def __post_init__(self) -> None:
        vars(self)["name"] = locate(self.name, None, self.hub)

    @classmethod
    def of(cls, adapter: str, name: str | os.PathLike[str] | None, revision: str | None) -> "Base":
        """By default, the model among the adapter's own files, or else the one that it names."""
        if name is None and holds_base(adapter, {}):
            name = adapter
        elif name is None:
            name, named_revision = named_base(adapter, {}, "name it with --model, or in Python with base=")
            revision = revision or named_revision
        return cls(os.fspath(name), revision)

    @property
    def hub(self) -> dict[str, Any]:
        return {"revision": self.revision}

    @cached_property
    def config(self) -> Any:
        return read_config(AutoConfig, self.name, self.hub | {"trust_remote_code": False}, {})[0]

    @cached_property
    def model(self) -> Any:
        """As `from_pretrained` would build it, but on `meta`."""
        config = copy.deepcopy(self.config)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        with blaming_config(self.name):
            layers = takeable(model := meta_model(config, trust_remote_code=False))
        for finding, layout in layers:
            experts = PackedLinearExperts(model.get_submodule(finding.name), layout, Options())
            for name, shape in layout.shapes.items():
                del vars(experts)[name]
                experts.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False))
            install(model, finding.name, experts)
        return model

    def open(self) -> tuple[Shards, Scheme]:
        """This downloads the weights of a model on the Hub."""
        parts = (self.config, self.config.get_text_config(decoder=True))
        declared = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
        layouts = {name: experts.layout for name, experts in offloaded_modules(self.model).items()}
        return open_checkpoint(self.name, self.hub, declared, self.model, layouts)
