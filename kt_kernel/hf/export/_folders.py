"""Adapter folders for vLLM and SGLang, and the plain layout with an A and a B for each matrix of each expert.

Servers know one rank and one scale, so each B takes in its scale and smaller ranks are padded with zeros.
"""

import copy
import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from torch import Tensor
from torch.nn.functional import pad
from transformers.core_model_loading import revert_weight_conversion

from kt_kernel.base._files import staged_folder
from kt_kernel.formats._checkpoint import PER_EXPERT_NAMES
from kt_kernel.formats._shard_writer import Pending, write_tensors
from kt_kernel.hf._adapter_files import ADAPTER_FILES, PREFIX
from kt_kernel.hf._experts import offloaded_modules
from kt_kernel.hf._names import ModelNames
from kt_kernel.hf._targets import shortest_suffixes, stock_modules
from kt_kernel.hf.export._update import Update, cannot_hold, zeros
from kt_kernel.ops._adapters import Lora
from kt_kernel.ops._packed import Projection

# The values that vLLM's --max-lora-rank may have.
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_STACKED_IN_VLLM = ("gpt_oss", "qwen3_5_moe", "qwen3_vl_moe", "qwen3_omni_moe")
# Layers that servers join into one, and so want all of.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)
_IN_SGLANG = {leaf for leaves in _JOINED for leaf in leaves} | {
    "o_proj", "out_proj", "in_proj", "down_proj", "q_b_proj", "kv_b_proj", "fc1_latent_proj", "fc2_latent_proj",
    "wq_b", "wk", "weights_proj", "embed_tokens", "lm_head",
}  # fmt: skip


def _leaf(module: str) -> str:
    return module.rpartition(".")[2]


class _Folder:
    """`pairs` maps the names of an A and a B, with `{}` for the letter, to their adapter."""

    def __init__(self, update: Update) -> None:
        self.update, self.rank, self.model = update, update.rank, update.model
        self.layouts = {name: experts.layout for name, experts in offloaded_modules(self.model).items()}
        self.names = ModelNames(self.model)
        self.pairs: dict[str, Lora] = {}

    @cached_property
    def _family(self) -> Any:
        """Whatever layout the model's own checkpoint had, an export follows the family's rules."""
        with torch.device("meta"):
            return type(self.model)(copy.deepcopy(self.model.config))

    def published(self, name: str, shape: tuple[int, ...]) -> dict[str, Tensor]:
        return revert_weight_conversion(self._family, {name: torch.empty(shape, device="meta")})

    def expert_names(self, module: str) -> dict[Projection, str]:
        """Format strings. The family's own names where its checkpoints have a tensor for each expert."""
        layout = self.layouts[module]
        result = {part: f"{module}.{{}}.{part}_proj" for parts in layout.parameters.values() for part in parts}
        for parameter in layout.parameters:
            for key in self.published(f"{module}.{parameter}", layout.shapes[parameter]):
                block, found, rest = key.rpartition(".experts.0.")
                if found and self.names(key) == [f"{module}.{parameter}"]:
                    leaf = rest.removesuffix(".weight")
                    result[PER_EXPERT_NAMES[leaf]] = f"{block}.experts.{{}}.{leaf}"
        return result

    def add(self, module: str, lora: Lora, is_embedding: bool = False) -> None:
        self.pairs[module + (".lora_embedding_{}" if is_embedding else ".lora_{}.weight")] = lora

    def add_each_expert(self, name: str, lora: Lora) -> None:
        for expert, (a, b) in enumerate(zip(lora.a, lora.b, strict=True)):
            self.add(name.format(expert), Lora(a, b, lora.scale))

    @property
    def modules(self) -> list[str]:
        return [key.partition(".lora_")[0] for key in self.pairs]

    def _pending(self, keys: str, lora: Lora) -> Iterator[Pending]:
        """A stack lies as in PEFT from 0.19.1 on: A is `[E * r, in]`, and B `[out, r * E]`."""
        missing, width = self.rank - lora.a.shape[-2], self.rank * lora.a.shape[:-2].numel()

        def b() -> list[Tensor]:
            padded = pad(lora.b * lora.scale, (0, missing))
            return [padded if padded.dim() == 2 else padded.permute(1, 2, 0)]

        shapes = (width, lora.a.shape[-1]), (lora.b.shape[-2], width)
        yield Pending(PREFIX + keys.format("A"), lora.a.dtype, shapes[0], lambda: [pad(lora.a, (0, 0, 0, missing))])
        yield Pending(PREFIX + keys.format("B"), lora.b.dtype, shapes[1], b)

    def write(self, folder: str | os.PathLike[str], rest: dict[str, Tensor], **settings: Any) -> None:
        config: Any = copy.deepcopy(self.update.config)
        config.r = config.lora_alpha = self.rank
        config.rank_pattern, config.alpha_pattern, config.target_parameters = {}, {}, None
        config.use_rslora, config.lora_dropout, config.inference_mode = False, 0.0, True
        vars(config).update(settings)
        tensors = [tensor for keys, lora in self.pairs.items() for tensor in self._pending(keys, lora)]
        tensors += [Pending(PREFIX + key, one.dtype, (*one.shape,), [one].copy) for key, one in rest.items()]
        with staged_folder(folder, ADAPTER_FILES) as stage:
            write_tensors(stage / SAFETENSORS_WEIGHTS_NAME, tensors)
            config.save_pretrained(str(stage))


def write_per_expert(update: Update, path: str | os.PathLike[str]) -> int:
    folder = _Folder(update)
    is_target = dict.fromkeys(stock_modules(update.model), False)
    for module, lora in update.dense.items():
        folder.add(module, lora, update.is_embedding(module))
    for module, layout in folder.layouts.items():
        names = folder.expert_names(module)
        is_target |= {name.format(expert): False for name in names.values() for expert in range(layout.num_experts)}
        for projection, lora in update.projections(module) if module in update.experts else ():
            folder.add_each_expert(names[projection], lora)
    is_target |= dict.fromkeys(folder.modules, True)
    folder.write(path, update.rest, target_modules=sorted(shortest_suffixes(is_target, folder.modules)))
    return folder.rank


class _ServerFolder(_Folder):
    """Under the published checkpoint's names, with zeros for the parts of a joined layer that are not adapted."""

    def __init__(self, update: Update, server: str) -> None:
        update.require_only_factors(server)
        super().__init__(update)
        self.server, self.model_type = server, self.model.config.model_type

    def add(self, module: str, lora: Lora, is_embedding: bool = False) -> None:
        if self.model_type == "qwen3_5_moe_text":  # transformers loads only that part of the published model
            module = re.sub(r"^model\.(?!language_model\.)", "model.language_model.", module)
        super().add(module, lora, is_embedding)

    def completed_dense(self) -> dict[str, Lora]:
        modules, dense = stock_modules(self.model), dict(self.update.dense)
        for module in self.update.dense:
            for leaf in next((leaves for leaves in _JOINED if _leaf(module) in leaves), ()):
                if (peer := module.removesuffix(_leaf(module)) + leaf) in modules and peer not in dense:
                    dense[peer] = zeros(modules[peer].get_parameter("weight").shape)
        return dense

    def published_module(self, module: str) -> str:
        shape = tuple(self.model.get_submodule(module).weight.shape)
        (name, tensor), *others = self.published(f"{module}.weight", shape).items()
        if others or tensor.shape != shape or len(self.names(name)) != 1:
            raise cannot_hold(self.server, f"the adapter of {module}, which the checkpoint stores otherwise", module)
        return name.removesuffix(".weight")

    def add_experts_apart(self, module: str) -> None:
        layout, adapted = self.layouts[module], dict(self.update.projections(module))
        for projection, name in self.expert_names(module).items():
            shape = layout.intermediate_size, layout.hidden_size
            nothing = zeros((layout.num_experts, *(shape[::-1] if projection == "down" else shape)))
            self.add_each_expert(name, adapted.get(projection, nothing))

    def add_experts_stacked(self, module: str) -> None:
        layout = self.layouts[module]
        for parameter, wrapper in zip(layout.parameters, (f"{module}.base_layer", module), strict=True):
            nothing = zeros((layout.num_experts, *layout.matrix_shape(parameter)))
            self.add(wrapper, self.update.experts[module].get(parameter, nothing))


def write_vllm(update: Update, path: str | os.PathLike[str]) -> int:
    folder = _ServerFolder(update, "vLLM")
    if folder.rank > _VLLM_RANKS[-1]:
        raise cannot_hold("vLLM", f"a rank above {_VLLM_RANKS[-1]}")
    for module, lora in folder.completed_dense().items():
        if _leaf(module) == "kv_b_proj":
            raise cannot_hold("vLLM", f"the adapter of {module}, whose weight it folds into attention", module)
        name = re.sub(r"\.router\.layer$", ".gate", folder.published_module(module))  # Granite's
        folder.add(name, lora, update.is_embedding(module))
    targets = set(map(_leaf, folder.modules))
    # A checkpoint of Qwen3.5's text part alone is served by another class, which keeps the experts apart.
    is_text_only = update.model.config.architectures == ["Qwen3_5MoeForCausalLM"]
    is_stacked = folder.model_type.startswith(_STACKED_IN_VLLM) and not is_text_only
    for module in update.experts:
        (folder.add_experts_stacked if is_stacked else folder.add_experts_apart)(module)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if is_stacked and update.experts else None
    targets = targets if is_stacked else set(map(_leaf, folder.modules))
    folder.write(path, {}, target_modules=sorted(targets), target_parameters=stacks)
    return next(rank for rank in _VLLM_RANKS if rank >= folder.rank)


def write_sglang(update: Update, path: str | os.PathLike[str]) -> int:
    folder = _ServerFolder(update, "SGLang")
    for module, lora in folder.completed_dense().items():
        name = folder.published_module(module)
        if _leaf(name) not in _IN_SGLANG:
            raise cannot_hold("SGLang", f"an adapter to {module}", module)
        if _leaf(name) != "in_proj_qkv":
            folder.add(name, lora, update.is_embedding(module))
            continue
        config = update.model.config.get_text_config(decoder=True)
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        for letter, b in zip("qkv", lora.b.split([keys, keys, len(lora.b) - 2 * keys]), strict=True):
            folder.add(name.removesuffix("qkv") + letter, Lora(lora.a, b, lora.scale))
    for module in update.experts:
        folder.add_experts_apart(module)
    # It sizes its buffers by these names, which must be its own.
    own = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"} | {f"in_proj_{x}": "in_proj_qkvz" for x in "qkvz"}
    folder.write(path, {}, target_modules=sorted({own.get(leaf, leaf) for leaf in map(_leaf, folder.modules)}))
    return folder.rank
