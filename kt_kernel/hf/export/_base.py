"""The base of a saved adapter, without its weights in memory."""

import copy
import json
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from peft.utils import CONFIG_NAME
from torch import nn
from transformers import AutoConfig

from kt_kernel.formats._quantised import Scheme
from kt_kernel.formats._shards import Shards
from kt_kernel.hf._checkpoints import open_checkpoint
from kt_kernel.hf._configs import read_config
from kt_kernel.hf._experts import PackedLinearExperts, offloaded_modules
from kt_kernel.hf._names import fetch
from kt_kernel.hf._offload import install
from kt_kernel.hf._options import Options
from kt_kernel.hf._survey import meta_model, takeable


@dataclass(frozen=True)
class Base:
    name: str
    revision: str | None = None

    @classmethod
    def of(cls, adapter: str, name: str | os.PathLike[str] | None, revision: str | None) -> "Base":
        """By default, the model that the adapter names."""
        if name is not None:
            return cls(os.fspath(name), revision)
        if (file := fetch(adapter, CONFIG_NAME, {})) is None:
            raise FileNotFoundError(f"{adapter} has no {CONFIG_NAME}")
        try:
            saved = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} is not an adapter's config: {error}") from None
        advice = "name it with --model, or in Python with base="
        if not (named := saved.get("base_model_name_or_path")):
            raise ValueError(f"{file} does not say which model the adapter is for: {advice}")
        if os.path.isabs(named) and not os.path.exists(named):
            raise FileNotFoundError(f"{file} is for the model {named}, which is no longer there: {advice}")
        return cls(named, revision or saved.get("revision"))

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
        model = meta_model(config, trust_remote_code=False)
        for finding, layout in takeable(model):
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
