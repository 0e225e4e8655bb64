"""What a family's published checkpoints call the modules of a model. vLLM and SGLang go by those names."""

import copy
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from kt_kernel.adapters._targets import stock_modules
from kt_kernel.checkpoint._experts import PER_EXPERT_NAMES
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.models._names import ModelNames
from kt_kernel.ops._packed import Projection


class Published:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.modules, self._names = model, stock_modules(model), ModelNames(model)
        self.layouts = {name: experts.layout for name, experts in offloaded_modules(model).items()}

    @cached_property
    def _family(self) -> PreTrainedModel:
        """Whatever layout the model's own checkpoint had, an export follows the family's rules."""
        with torch.device("meta"):
            return type(self.model)(copy.deepcopy(self.model.config))

    def _stored(self, name: str, shape: tuple[int, ...]) -> dict[str, Tensor]:
        return revert_weight_conversion(self._family, {name: torch.empty(shape, device="meta")})

    def shape(self, module: str) -> tuple[int, ...]:
        return tuple(self.modules[module].get_parameter("weight").shape)

    def pieces(self, module: str) -> dict[str, Tensor | slice]:
        """The checkpoint's modules that hold its weight, and its rows in each. Empty if it is joined or turned."""
        key, (rows, *columns) = f"{module}.weight", self.shape(module)
        stored = self._stored(key, self.shape(module))
        if any([*one.shape[1:]] != columns or len(self._names(name)) != 1 for name, one in stored.items()):
            return {}
        if len(stored) == 1:
            return {name.removesuffix(".weight"): slice(None) for name, one in stored.items() if len(one) == rows}
        numbers = revert_weight_conversion(self._family, {key: torch.arange(rows, device="cpu")[:, None]})
        return {name.removesuffix(".weight"): own[:, 0] for name, own in numbers.items()}

    def expert_names(self, module: str) -> dict[Projection, str]:
        """Format strings. The family's own names where its checkpoints have a tensor for each expert."""
        layout = self.layouts[module]
        result = {part: f"{module}.{{}}.{part}_proj" for parts in layout.parameters.values() for part in parts}
        for parameter in layout.parameters:
            for key in self._stored(f"{module}.{parameter}", layout.shapes[parameter]):
                block, found, rest = key.rpartition(".experts.0.")
                if found and self._names(key) == [f"{module}.{parameter}"]:
                    leaf = rest.removesuffix(".weight")
                    result[PER_EXPERT_NAMES[leaf]] = f"{block}.experts.{{}}.{leaf}"
        return result
