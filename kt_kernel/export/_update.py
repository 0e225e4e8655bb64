"""What an adapter does to its base, as plain tensors, whether it is in a model or in files."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kt_kernel.adapters._files import PREFIX, SavedAdapter
from kt_kernel.adapters._lora_layer import extras_of, factor_keys, is_mirrored, stacked_views
from kt_kernel.adapters._targets import scales_of, stock_modules
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.ops._adapters import Lora
from kt_kernel.ops._packed import Projection

_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others, such as PiSSA, change the base.
_OTHER_METHODS = ("use_dora", "alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora")


def cannot_hold(target: str, what: str, module: str = "") -> ValueError:
    retrain = f", or train without {module.rpartition('.')[2]} among the target modules" if module else ""
    return ValueError(f"{target} cannot apply {what}: merge the adapter into its base with `kt-moe merge`{retrain}")


class Update:
    """Everything is keyed by the names in `model`, the base.

    `dense` has a module's A `[r, in]` and B `[out, r]`; an embedding's inputs are the tokens. `experts` has a module's
    adapter for each stacked parameter. `rest` has what else the adapter holds, such as whole modules.
    """

    def __init__(
        self, model: PreTrainedModel, config: Any, origin: str, tensors: dict[str, Tensor], scales: dict[str, float]
    ) -> None:
        self.model, self.config, self.origin = model, config, origin
        self.layouts = {name: experts.layout for name, experts in offloaded_modules(model).items()}
        self.rest = {key.removeprefix(PREFIX): tensor.detach().cpu() for key, tensor in tensors.items()}
        self.dense: dict[str, Lora] = {}
        self.experts: dict[str, dict[str, Lora]] = {}
        modules, scales = stock_modules(model), dict(scales)
        for module, layout in self.layouts.items():
            for parameter, keys in factor_keys(module, layout, scales).items():
                mirrored, shape = is_mirrored(layout), layout.matrix_shape(parameter)
                a, b = self._take(keys, shape[::-1] if mirrored else shape, layout.num_experts)
                lora = Lora(*stacked_views(layout, a, b, mirrored), scales.pop(f"{module}.{parameter}"))
                self.experts.setdefault(module, {})[parameter] = lora
        for target, scale in scales.items():
            name = target.removesuffix(".weight")
            weight = getattr(modules.get(name), "weight", None)
            if weight is None or weight.dim() != 2 or isinstance(modules[name], Conv1D) or config.lora_bias:
                raise ValueError(f"the adapter of {name} is not a pair of matrices, and servers cannot read it")
            rows, columns = self.rest.get(f"{name}.base_layer.weight", weight).shape  # it may have been resized
            if isinstance(modules[name], nn.Embedding):
                self.dense[name] = Lora(*self._take(f"{name}.lora_embedding_{{}}", (columns, rows)), scale)
            else:
                self.dense[name] = Lora(*self._take(f"{name}.lora_{{}}.weight", (rows, columns)), scale)
        for key in self.rest:
            if ".lora_" in key and not config.use_dora:
                raise ValueError(f"{key} in {origin} has no place in this model: is it for another one?")

    @classmethod
    def of_model(cls, model: PeftModel) -> "Update":
        if len(model.active_adapters) != 1:
            raise ValueError(f"exactly one adapter must be active, not {model.active_adapters}")
        (adapter,), base = model.active_adapters, cast(PreTrainedModel, model.get_base_model())
        scales = {}
        for name, layer in base.named_modules():
            if isinstance(layer, LoraLayer) and adapter in layer.r:
                target = filter(None, (name.replace(".base_layer", ""), getattr(layer, "parameter_name", None)))
                scales[".".join(target)] = layer.scaling[adapter]
        tensors = get_peft_model_state_dict(model, adapter_name=adapter)
        return cls(base, model.peft_config[adapter], f"the adapter {adapter!r}", tensors, scales)

    @classmethod
    def of_folder(cls, base: PreTrainedModel, folder: str) -> "Update":
        saved = SavedAdapter(base, folder, False, {})
        return cls(base, saved.config, str(saved.file), saved.tensors, scales_of(base, saved.config))

    def _take(self, keys: str, shape: tuple[int, ...], count: int = 1) -> tuple[Tensor, Tensor]:
        """The A and B of `count` matrices of this shape."""
        for key in map(keys.format, "AB"):
            if key not in self.rest:
                raise ValueError(f"{self.origin} lacks {key}")
            if not self.rest[key].isfinite().all():
                raise ValueError(f"{key} in {self.origin} is not finite")
        a, b = (self.rest.pop(keys.format(factor)) for factor in "AB")
        width = max(count, len(a) // count * count)
        for factor, tensor, wanted in (("A", a, [width, shape[1]]), ("B", b, [shape[0], width])):
            if list(tensor.shape) != wanted:
                cause = f"has the shape {list(tensor.shape)}, not {wanted}: is it for another model?"
                raise ValueError(f"{keys.format(factor)} in {self.origin} {cause}")
        return a, b

    @property
    def rank(self) -> int:
        stacks = (lora for loras in self.experts.values() for lora in loras.values())
        return max(lora.a.shape[-2] for lora in (*self.dense.values(), *stacks))

    def is_embedding(self, module: str) -> bool:
        layer = self.model.get_submodule(module)
        return isinstance(layer.get_base_layer() if isinstance(layer, LoraLayer) else layer, nn.Embedding)

    def projections(self, module: str) -> Iterator[tuple[Projection, Lora]]:
        """Those of an experts module that are adapted, each with its own rows of B."""
        for parameter, lora in self.experts.get(module, {}).items():
            half = extras_of(self.config).halves.get(f"{module}.{parameter}")
            for projection, rows in self.layouts[module].parts(parameter).items():
                if half in (None, projection):
                    yield projection, Lora(lora.a, lora.b[:, rows], lora.scale)

    def require_plain_lora(self) -> None:
        odd = [option for option in _OTHER_METHODS if getattr(self.config, option, None)]
        if self.config.init_lora_weights not in _PLAIN_STARTS:
            odd.append(f"init_lora_weights={self.config.init_lora_weights!r}")
        if odd:
            raise ValueError(
                f"{self.origin} is more than a sum of low-rank products ({odd[0]}), so only PEFT applies it"
            )

    def require_only_factors(self, target: str) -> None:
        """Beside an adapter on either embedding, PEFT saves frozen copies of both, which a server has already."""
        self.require_plain_lora()
        vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        for key, tensor in self.rest.items():
            is_trained = any(f".{module}." in f".{key}" for module in self.config.modules_to_save or ())
            if is_trained or not key.endswith(".weight") or tensor.dim() != 2 or len(tensor) != vocabulary:
                raise cannot_hold(target, f"{key}, which {self.origin} holds whole")


def zeros(shape: tuple[int, ...]) -> Lora:
    """An adapter that does nothing to a matrix, or a stack, of this shape."""
    return Lora(torch.zeros(*shape[:-2], 1, shape[-1]), torch.zeros(*shape[:-1], 1), 1.0)
