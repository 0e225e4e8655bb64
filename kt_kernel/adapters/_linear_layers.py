"""The modules on which an adapter would fail, or would learn nothing from text. "all-linear" leaves them out."""

import re

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from kt_kernel.models._experts import PackedLinearExperts

FUSED_ON_A_GPU = "Mamba's GPU kernel reads its weight directly"
# Linear layers whose weight is read without a call, as `ParentClass.attribute`.
_BYPASSED = re.compile(r"\w*Mamba\w*\.dt_proj|LongcatFlashTopkRouter\.classifier|MultiheadAttention\.out_proj")
# Between a tower and the language model. DiffusionGemma has it in the same part as its experts.
_PROJECTOR = re.compile(r"(^|\.)embed_(vision|audio)\.")


def _ancestors(name: str, modules: dict[str, nn.Module]) -> list[nn.Module]:
    """The nearest first."""
    parts = name.split(".")
    return [modules[".".join(parts[:length])] for length in reversed(range(len(parts)))]


def _part_of(ancestors: list[nn.Module]) -> type | None:
    """The text, vision and audio parts of a model each have a class of config."""
    return next((type(module.config) for module in ancestors if isinstance(module, PreTrainedModel)), None)


def unlearnable(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, str]:
    """The reason for each such module among `modules`, which are those of `model` without adapters."""
    modules = {"": model} | modules
    experts = [name for name, module in modules.items() if isinstance(module, PackedLinearExperts)]
    language = {_part_of(_ancestors(name, modules)) for name in experts}
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    head = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
    reasons = {}
    for name, module in list(modules.items())[1:]:
        ancestors = _ancestors(name, modules)
        place = f"{type(ancestors[0]).__name__}.{name.rpartition('.')[2]}"
        if _PROJECTOR.search(name) or (experts and _part_of(ancestors) not in language and module is not head):
            reasons[name] = "it is outside the language model"
        elif type(module).__name__.endswith("GroupedLinear"):
            reasons[name] = "it multiplies each group of heads by a matrix of its own"
        elif _BYPASSED.fullmatch(place):
            reasons[name] = "its layer reads its weight directly"
        elif re.fullmatch(r"\w*Mamba\w*\.out_proj", place):
            reasons[name] = FUSED_ON_A_GPU
        elif any(type(ancestor).__name__.endswith("Indexer") for ancestor in ancestors):
            reasons[name] = "it only ranks tokens, and gets no gradient"
    return reasons


def is_inside_router(name: str, modules: dict[str, nn.Module]) -> bool:
    """Whether its parent is a module beside the experts that has their router's usual name."""
    block, _, parent = name.rpartition(".")[0].rpartition(".")
    return parent in ("gate", "router") and isinstance(modules.get(f"{block}.experts"), PackedLinearExperts)
