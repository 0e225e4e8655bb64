"""Adapter folders for vLLM and SGLang, and the plain layout with an A and a B for each matrix of each expert.

Servers know one rank and one scale, so each B takes in its scale and smaller ranks are padded with zeros.
"""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from torch import Tensor
from torch.nn.functional import pad

from kt_kernel.adapters._files import ADAPTER_FILES, PREFIX
from kt_kernel.adapters._targets import shortest_suffixes
from kt_kernel.base._files import staged_folder
from kt_kernel.checkpoint._shard_writer import Pending, write_tensors
from kt_kernel.checkpoint._shards import read_header
from kt_kernel.export._servers import VLLM_RANKS, Published, joined_with, leaf, require_served, values_are_keys
from kt_kernel.export._update import Update, zeros
from kt_kernel.ops._adapters import Lora

# The families whose classes in vLLM have `is_3d_moe_weight`.
_STACKED_IN_VLLM = ("gemma4", "gpt_oss", "qwen3_5_moe", "qwen3_vl_moe", "qwen3_omni_moe")
# Of these, transformers loads only a part of the published model, whose modules then have shorter names.
_PREFIXES = {
    "qwen3_5_moe_text": (r"^model\.(?!language_model\.)", "model.language_model."),
    "llama4_text": (r"^(?!language_model\.)", "language_model."),
}
# In the metadata of an export's safetensors file, so that it goes when another program saves over that.
_MARK = {"kt_moe_export": "1"}
_OF_A_MODEL = ("config.json", CONFIG_NAME, "*.safetensors", "*.bin", "*.pt", "*.pth", "*.index.json")


def _is_marked(file: Path) -> bool:
    with suppress(OSError, ValueError):
        return _MARK.keys() <= read_header(file)[1].keys()
    return False


def require_replaceable_folder(folder: str | os.PathLike[str], is_save: bool = False) -> None:
    """An export replaces only an earlier one. A save replaces any adapter, as `save_pretrained` does."""
    found = {path.name for pattern in _OF_A_MODEL for path in Path(folder).glob(pattern)}
    if is_save:
        found = {name for name in found - {CONFIG_NAME} if not ADAPTER_FILES.fullmatch(name)}
    elif _is_marked(Path(folder, SAFETENSORS_WEIGHTS_NAME)):
        found -= {CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME}
    if found:
        cause = f"{folder} holds {min(found)}, which is not an earlier export's"
        raise FileExistsError(f"{cause}, so nothing is written there: choose another place")


class _Folder:
    """`pairs` maps the names of an A and a B, with `{}` for the letter, to their adapter."""

    def __init__(self, update: Update) -> None:
        self.update, self.rank, self.model = update, update.rank, update.model
        self.published = Published(self.model)
        self.pairs: dict[str, Lora] = {}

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

    def write(self, folder: str | os.PathLike[str], rest: dict[str, Tensor], **settings: object) -> None:
        config = copy.deepcopy(self.update.config)
        config.r = config.lora_alpha = self.rank
        config.rank_pattern, config.alpha_pattern, config.target_parameters = {}, {}, None
        config.use_rslora, config.lora_dropout, config.inference_mode = False, 0.0, True
        vars(config).update(settings)
        tensors = [tensor for keys, lora in self.pairs.items() for tensor in self._pending(keys, lora)]
        tensors += [Pending(PREFIX + key, one.dtype, (*one.shape,), [one].copy) for key, one in rest.items()]
        with staged_folder(folder, ADAPTER_FILES) as stage:
            write_tensors(stage / SAFETENSORS_WEIGHTS_NAME, tensors, metadata=_MARK)
            config.save_pretrained(str(stage))


def write_per_expert(update: Update, path: str | os.PathLike[str]) -> int:
    folder = _Folder(update)
    is_target = dict.fromkeys(folder.published.modules, False)
    for module, lora in update.dense.items():
        folder.add(module, lora, update.is_embedding(module))
    for module, layout in update.layouts.items():
        names = folder.published.expert_names(module, layout)
        is_target |= {name.format(expert): False for name in names.values() for expert in range(layout.num_experts)}
        for projection, lora in update.projections(module):
            folder.add_each_expert(names[projection], lora)
    is_target |= dict.fromkeys(folder.modules, True)
    folder.write(path, update.rest, target_modules=sorted(shortest_suffixes(is_target, folder.modules)))
    return folder.rank


class _ServerFolder(_Folder):
    """Under the published checkpoint's names, with zeros for the parts of a joined layer that are not adapted."""

    def __init__(self, update: Update, layout: str) -> None:
        super().__init__(update)
        require_served(layout, update, self.published)
        self.model_type = self.model.config.model_type

    def add(self, module: str, lora: Lora, is_embedding: bool = False) -> None:
        if self.model_type in _PREFIXES and self.model.config.architectures != ["Llama4ForCausalLM"]:
            module = re.sub(*_PREFIXES[self.model_type], module)
        super().add(module, lora, is_embedding)

    def completed_dense(self) -> Iterator[tuple[str, Lora, bool]]:
        """Each module's published name, its adapter, and whether it is an embedding."""
        dense = dict(self.update.dense)
        for peer in (peer for module in self.update.dense for peer in joined_with(module)):
            if peer in self.published.modules and peer not in dense:
                dense[peer] = zeros(self.published.shape(peer))
        for module, lora in dense.items():
            for name, rows in self.published.pieces(module).items():
                yield name, Lora(lora.a, lora.b[rows], lora.scale), self.update.is_embedding(module)
                if leaf(module) == "k_proj" and values_are_keys(self.published, module):  # Servers hold it twice.
                    yield name.removesuffix("k_proj") + "v_proj", lora, False

    def add_experts_apart(self, module: str, ungated: str = "") -> None:
        """`ungated` is the server's own name, if it has one, for the up projection of experts that have no gate."""
        layout, adapted = self.update.layouts[module], dict(self.update.projections(module))
        for projection, name in self.published.expert_names(module, layout).items():
            if ungated and projection == "up" and not layout.activation.has_gate:
                name = name.removesuffix(leaf(name)) + ungated
            nothing = zeros((layout.num_experts, *layout.projection_shape(projection)))
            self.add_each_expert(name, adapted.get(projection, nothing))

    def add_experts_stacked(self, module: str) -> None:
        layout = self.update.layouts[module]
        for parameter, wrapper in zip(layout.parameters, (f"{module}.base_layer", module), strict=True):
            nothing = zeros((layout.num_experts, *layout.matrix_shape(parameter)))
            self.add(wrapper, self.update.experts[module].get(parameter, nothing))


def write_vllm(update: Update, path: str | os.PathLike[str]) -> int:
    folder = _ServerFolder(update, "vllm")
    for name, lora, is_embedding in folder.completed_dense():
        folder.add(re.sub(r"\.router\.layer$", ".gate", name), lora, is_embedding)  # Granite's
    targets = set(map(leaf, folder.modules))
    # A checkpoint of Qwen3.5's text part alone is served by another class, which keeps the experts apart.
    is_text_only = update.model.config.architectures == ["Qwen3_5MoeForCausalLM"]
    is_stacked = folder.model_type.startswith(_STACKED_IN_VLLM) and not is_text_only
    for module in update.experts:
        (folder.add_experts_stacked if is_stacked else folder.add_experts_apart)(module)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if is_stacked and update.experts else None
    targets = targets if is_stacked else set(map(leaf, folder.modules))
    folder.write(path, {}, target_modules=sorted(targets), target_parameters=stacks)
    return next(rank for rank in VLLM_RANKS if rank >= folder.rank)


def write_sglang(update: Update, path: str | os.PathLike[str]) -> int:
    folder = _ServerFolder(update, "sglang")
    for name, lora, is_embedding in folder.completed_dense():
        if leaf(name) != "in_proj_qkv":
            folder.add(name, lora, is_embedding)
            continue
        config = update.model.config.get_text_config(decoder=True)
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        for letter, b in zip("qkv", lora.b.split([keys, keys, len(lora.b) - 2 * keys]), strict=True):
            folder.add(name.removesuffix("qkv") + letter, Lora(lora.a, b, lora.scale))
    for module in update.experts:
        folder.add_experts_apart(module, ungated="gate_proj")
    # It sizes its buffers by these names, which must be its own.
    own = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"} | {f"in_proj_{x}": "in_proj_qkvz" for x in "qkvz"}
    names = {"self_attn.gate_proj" if name.endswith(".self_attn.gate_proj") else leaf(name) for name in folder.modules}
    folder.write(path, {}, target_modules=sorted({own.get(name, name) for name in names}))
    return folder.rank
