"""Which modules' adapters each server can apply. An export asks here, and so does a run before its first step."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from kt_kernel.adapters._targets import Targets, stock_modules
from kt_kernel.checkpoint._experts import PER_EXPERT_NAMES
from kt_kernel.checkpoint.gguf._names import ARCHITECTURES
from kt_kernel.checkpoint.gguf._pieces import pieces_of
from kt_kernel.export._update import Update, cannot_hold
from kt_kernel.models._names import ModelNames
from kt_kernel.models._saving import skeleton_of
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import Projection

SERVERS = {"gguf": "llama.cpp", "vllm": "vLLM", "sglang": "SGLang"}
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that its --max-lora-rank may have
# The families whose classes in vLLM 0.36 lack `SupportsLoRA`. A later release may take their exports.
_NO_ADAPTERS_IN_VLLM = (
    "cohere2_moe", "diffusion_gemma", "ergo", "flint", "hy_v4_vl", "kimi_linear", "mimo_v2_flash", "minimax_m3_vl",
    "step3p7", "zaya",
)  # fmt: skip
# Layers that vLLM and SGLang join into one, and so want all of.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)
# Mamba's in_proj is not here, since SGLang adapts only some of its rows.
_IN_SGLANG = {name for names in _JOINED for name in names} | {
    "o_proj", "out_proj", "down_proj", "q_b_proj", "kv_b_proj", "fc1_latent_proj", "fc2_latent_proj",
    "embed_tokens", "lm_head",
}  # fmt: skip
_INDEXER_IN_SGLANG = (".indexer.wq_b", ".indexer.wk", ".indexer.weights_proj")
# Small layers that would be all that keeps a family from SGLang.
_SMALL = r".*\.(shared_expert_gate|in_proj_(a|b|ba)|per_layer_\w+)"
# llama.cpp loads adapters for these modules, and then multiplies by the bare weights.
_AROUND_THE_LATENT = r"(.*\.)?(q_proj|q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|lm_head)"
_IGNORED = {
    "deepseek2": _AROUND_THE_LATENT,
    "glm-dsa": rf"{_AROUND_THE_LATENT}|.*\.indexer\..*",
    "kimi-linear": rf"{_AROUND_THE_LATENT}|.*\.(k|v|b|[fg]_[ab])_proj",
    "deepseek4": r".*\.o_a_proj|lm_head",
    "nemotron_h_moe": r".*\.fc[12]_latent_proj",
    "gemma4": r".*\.(per_layer_model_projection|embed_tokens_per_layer)",
}
# Its build 9222 aborts on an adapter for these. Newer source has fixed that.
_FRAGILE = {"glm4moe": r".*\.(o_proj|mlp\.down_proj|shared_experts\.down_proj)"}


class Published:
    """What a family's published checkpoints call the modules of a model. vLLM and SGLang go by those names."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.modules, self._names = model, stock_modules(model), ModelNames(model)

    @cached_property
    def _family(self) -> PreTrainedModel:
        """Whatever layout the model's own checkpoint had, an export follows the family's rules."""
        return skeleton_of(self.model)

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

    def expert_names(self, module: str, layout: Layout) -> dict[Projection, str]:
        """Format strings. The family's own names where its checkpoints have a tensor for each expert."""
        result = {part: f"{module}.{{}}.{part}_proj" for parts in layout.parameters.values() for part in parts}
        for parameter in layout.parameters:
            for key in self._stored(f"{module}.{parameter}", layout.shapes[parameter]):
                block, found, rest = key.rpartition(".experts.0.")
                if found and self._names(key) == [f"{module}.{parameter}"]:
                    own = rest.removesuffix(".weight")
                    result[PER_EXPERT_NAMES[own]] = f"{block}.experts.{{}}.{own}"
        return result


def leaf(module: str) -> str:
    return module.rpartition(".")[2]


def joined_with(module: str) -> list[str]:
    """The parts of the layer that servers join it into, whether or not the model has them all."""
    names = next((names for names in _JOINED if leaf(module) in names), ())
    return [module.removesuffix(leaf(module)) + name for name in names]


def values_are_keys(published: Published, module: str) -> bool:
    """Whether it is in one of Gemma 4's attention layers that have no `v_proj`, and use `k_proj` for both."""
    has_such_layers = getattr(published.model.config.get_text_config(decoder=True), "attention_k_eq_v", False)
    keys, values = (module.removesuffix(leaf(module)) + name for name in ("k_proj", "v_proj"))
    return has_such_layers and keys in published.modules and values not in published.modules


def _ignored(config: PreTrainedConfig) -> str:
    """A pattern. In Kimi-Linear, llama.cpp applies an adapter to `o_proj` only in the layers of full attention."""
    pattern = _IGNORED.get(architecture := ARCHITECTURES.get(config.model_type, ""), "")
    if architecture != "kimi-linear":
        return pattern
    linear = "|".join(str(layer) for layer, kind in enumerate(config.layer_types) if kind == "linear_attention")
    return rf"{pattern}|.*\.({linear})\.self_attn\.o_proj"


def _fragile(config: PreTrainedConfig) -> str:
    return _FRAGILE.get(ARCHITECTURES.get(config.model_type, ""), "")


def aborts_llama_cpp(config: PreTrainedConfig, module: str) -> bool:
    return bool(re.fullmatch(_fragile(config), module))


def unserved_modules(config: PreTrainedConfig) -> str:
    """A pattern for the modules that a run leaves out by default, so that its adapter can go to every server."""
    return "|".join(filter(None, (_ignored(config), _fragile(config), r".*\.kv_b_proj", _SMALL)))


def _in_llama_cpp(published: Published, module: str) -> str | None:
    config = published.model.config
    is_end = isinstance(published.modules[module], nn.Embedding) or module == "lm_head"
    if is_end and config.get_text_config(decoder=True).tie_word_embeddings:
        return f"an adapter to {module} alone, as the head shares the embedding"
    is_text = not re.search("vis(ual|ion)|audio", module)
    has_place = is_text and pieces_of(config, f"{module}.weight", published.shape(module))
    return None if has_place and not re.fullmatch(_ignored(config), module) else f"an adapter to {module}"


def _stored_otherwise(published: Published, module: str) -> str | None:
    return None if published.pieces(module) else f"the adapter of {module}, which the checkpoint stores otherwise"


def _in_vllm(published: Published, module: str) -> str | None:
    if leaf(module) == "kv_b_proj":
        return f"the adapter of {module}, whose weight it folds into attention"
    return _stored_otherwise(published, module)


def _in_sglang(published: Published, module: str) -> str | None:
    if not (names := published.pieces(module)):
        return _stored_otherwise(published, module)
    is_known = all(leaf(name) in _IN_SGLANG or name.endswith(_INDEXER_IN_SGLANG) for name in names)
    is_whole = leaf(module) in ("gate_proj", "up_proj") or all(one in published.modules for one in joined_with(module))
    return None if is_known and (is_whole or values_are_keys(published, module)) else f"an adapter to {module}"


# Each says what its server cannot apply, or None.
_OBSTACLES: dict[str, Callable[[Published, str], str | None]] = {
    "gguf": _in_llama_cpp,
    "vllm": _in_vllm,
    "sglang": _in_sglang,
}


def require_served(layout: str, update: Update, published: Published) -> None:
    update.require_only_factors(SERVERS[layout])
    if layout == "vllm" and update.rank > VLLM_RANKS[-1]:
        raise cannot_hold("vLLM", f"a rank above {VLLM_RANKS[-1]}")
    for module in update.dense:
        if what := _OBSTACLES[layout](published, module):
            raise cannot_hold(SERVERS[layout], what, module)


def family_obstacle(layout: str, model_type: str) -> str | None:
    """Why no adapter for this family can go to that server, if none can."""
    if layout == "gguf" and model_type not in ARCHITECTURES:
        return f"kt-moe writes no GGUF for {model_type} models"
    if layout == "vllm" and model_type.startswith(_NO_ADAPTERS_IN_VLLM):
        return f"its release 0.36 takes no adapters for {model_type} models"
    return None


def ruled_out(model: Any, targets: Targets) -> dict[str, str]:
    """For each layout that an adapter with these targets should not be exported to, the reason."""
    published = Published(model)
    names = [*targets.modules, *(name.removesuffix(".weight") for name in targets.parameters if leaf(name) == "weight")]
    one_of_each = {re.sub(r"\.\d+\.", ".", name): name for name in reversed(names)}.values()
    reasons = {}
    for layout, obstacle in _OBSTACLES.items():
        if reason := family_obstacle(layout, model.config.model_type):
            reasons[layout] = reason
        elif unserved := {
            leaf(name)
            for name in one_of_each
            if obstacle(published, name) or (layout == "gguf" and aborts_llama_cpp(model.config, name))
        }:
            reasons[layout] = f"it cannot apply adapters to {', '.join(sorted(unserved))}"
    if max(size.rank for size in (targets.modules | targets.parameters).values()) > VLLM_RANKS[-1]:
        reasons["vllm"] = f"it takes no rank above {VLLM_RANKS[-1]}"
    return reasons
