"""`export_adapter`: an A and a B for each matrix of each expert, as vLLM and SGLang read them."""

import copy
import os
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers.core_model_loading import revert_weight_conversion

from kt_kernel.base._files import staged_folder
from kt_kernel.formats._checkpoint import PER_EXPERT_NAMES
from kt_kernel.hf._adapter_files import ADAPTER_FILES, PREFIX
from kt_kernel.hf._experts import offloaded_modules
from kt_kernel.hf._lora_layer import ParamWrapper
from kt_kernel.hf._names import ModelNames
from kt_kernel.hf._targets import shortest_suffixes, stock_modules
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import Projection


def _expert_names(model: Any, names: ModelNames, module: str, layout: Layout) -> dict[Projection, str]:
    """Format strings. The family's own names where its checkpoints have a tensor for each expert."""
    result = {part: f"{module}.{{}}.{part}_proj" for parts in layout.parameters.values() for part in parts}
    for parameter in layout.parameters:
        stack = torch.empty(layout.shapes[parameter], device="meta")
        for key in revert_weight_conversion(model, {f"{module}.{parameter}": stack}):
            block, found, rest = key.rpartition(".experts.0.")
            if found and names(key) == [f"{module}.{parameter}"]:
                leaf = rest.removesuffix(".weight")
                result[PER_EXPERT_NAMES[leaf]] = f"{block}.experts.{{}}.{leaf}"
    return result


def export_adapter(model: PeftModel, folder: str | os.PathLike[str], layout: str = "per-expert") -> None:
    """Writes the active adapter for an inference server. `save_pretrained` writes the layout for stock PEFT.

    Servers know one rank and one scale, so each B takes in its scale and smaller ranks are padded with zeros.
    """
    if layout != "per-expert":
        raise ValueError(f"layout must be 'per-expert', not {layout!r}; model.save_pretrained writes PEFT's layout")
    if not isinstance(model, PeftModel) or not offloaded_modules(model):
        raise TypeError("export_adapter takes a model from kt_kernel.get_peft_model or kt_kernel.load_adapter")
    if len(model.active_adapters) != 1:
        raise ValueError(f"exactly one adapter must be active, not {model.active_adapters}")
    (adapter,) = model.active_adapters
    base = model.get_base_model()
    with torch.device("meta"):  # whatever layout its own checkpoint had, this one follows the family's rules
        family = type(base)(copy.deepcopy(base.config))
    names, offloaded = ModelNames(base), offloaded_modules(base)
    matrices = {name: _expert_names(family, names, name, each.layout) for name, each in offloaded.items()}
    is_target = dict.fromkeys(stock_modules(base), False)
    for module, experts in offloaded.items():
        is_target |= {name.format(e): False for name in matrices[module].values() for e in range(experts.num_experts)}

    layers: dict[str, Any] = {
        name: layer for name, layer in base.named_modules() if isinstance(layer, LoraLayer) and adapter in layer.r
    }
    rank = max(layer.r[adapter] for layer in layers.values())
    rest = get_peft_model_state_dict(model, adapter_name=adapter)
    tensors: dict[str, Tensor] = {}

    def add(module: str, a: Tensor, b: Tensor, scale: float, suffix: str = "lora_{}.weight") -> None:
        is_target[module] = True
        tensors[f"{PREFIX}{module}.{suffix.format('A')}"] = pad(a.detach().cpu(), (0, 0, 0, rank - len(a))).clone()
        tensors[f"{PREFIX}{module}.{suffix.format('B')}"] = pad(b.detach().cpu() * scale, (0, rank - len(a)))

    for name, layer in layers.items():
        suffix = "lora_{}.weight" if adapter in layer.lora_A else "lora_embedding_{}"
        a, b = (rest.pop(f"{PREFIX}{name}.{suffix.format(factor)}") for factor in "AB")
        module = name.replace(".base_layer", "")
        if isinstance(layer, ParamWrapper):
            lora = layer.lora(adapter)
            for projection, rows in layer.experts.layout.parts(layer.parameter_name).items():
                if layer.halves[adapter] in (None, projection):
                    for e, (a, b) in enumerate(zip(lora.a, lora.b[:, rows].contiguous(), strict=True)):
                        add(matrices[module][projection].format(e), a, b, lora.scale)
        elif a.dim() != 2 or getattr(layer, "parameter_name", "weight") != "weight" or layer.lora_bias[adapter]:
            raise ValueError(f"the adapter of {module} is not a pair of matrices, and servers cannot read it")
        else:
            add(module, a, b, layer.scaling[adapter], suffix)

    config: Any = copy.deepcopy(model.peft_config[adapter])
    config.target_modules = sorted(shortest_suffixes(is_target, [name for name in is_target if is_target[name]]))
    config.r = config.lora_alpha = rank
    config.rank_pattern, config.alpha_pattern, config.target_parameters = {}, {}, None
    config.use_rslora, config.lora_dropout, config.inference_mode = False, 0.0, True
    with staged_folder(folder, ADAPTER_FILES) as stage:
        tensors |= {key: tensor.detach().cpu().clone() for key, tensor in rest.items()}
        save_file({k: v.contiguous() for k, v in tensors.items()}, stage / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
        config.save_pretrained(str(stage))
