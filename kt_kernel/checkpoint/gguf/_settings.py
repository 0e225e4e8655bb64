"""The config.json that a GGUF file was converted from, as far as the file tells. Gaps are filled as llama.cpp does."""

import math
from collections.abc import Callable
from typing import Any

from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._vocabulary import Vocabulary

_MAX_SIZE = 1 << 20
_MAX_EXPERTS = 1 << 12
# Keys, or their beginnings, that change what llama.cpp computes in a way that these models in transformers cannot.
_UNMATCHED = ("attention.temperature_", "rope.scaling.yarn_ext_factor", "attention.clamp_kqv", "attention.causal")

Settings = dict[str, Any]


class _Model:
    """Reads the settings that begin with the architecture's name."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.prefix = file, f"{architecture}."
        self.layers = self.size("block_count") - self.size("nextn_predict_layers", 0, least=0)
        for layer in range(self.layers):
            file.tensor(f"blk.{layer}.attn_norm.weight")
        self.sparse = [layer for layer in range(self.layers) if f"blk.{layer}.ffn_gate_inp.weight" in file.tensors]
        if not self.sparse:
            raise ValueError(f"{file} holds a {architecture} model without routed experts: it has no ffn_gate_inp")
        self.experts = self.size("expert_count", most=_MAX_EXPERTS)
        self.hidden, self.heads = self.size("embedding_length"), self.size("attention.head_count")
        self.head_dim = self.size("attention.key_length", self.hidden // self.heads)
        self.has_attention_bias = self.has("attn_q.bias", "attn_qkv.bias")

    def get(self, key: str, kind: type, default: object = ..., of: type | None = None) -> Any:
        value = self.file.get(self.prefix + key, kind, default, of)
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"the setting {self.prefix}{key} in {self.file} is {value}")
        return value

    def size(self, key: str, default: object = ..., least: int = 1, most: int = _MAX_SIZE) -> Any:
        value = self.get(key, int, default)
        if value is not default and not least <= value <= most:
            raise ValueError(
                f"the setting {self.prefix}{key} in {self.file} is {value:,}, not from {least} to {most:,}"
            )
        return value

    def has(self, *tensors: str) -> bool:
        """Whether any layer has one of these."""
        return any(f"blk.{layer}.{name}" in self.file.tensors for layer in range(self.layers) for name in tensors)

    def width(self, key: str, tensor: str) -> int:
        """Early files lack some sizes, which the inputs of a down projection show."""
        return self.size(key, None) or self.file.tensor(f"blk.{self.sparse[0]}.{tensor}.weight").shape[-1]

    @property
    def expert_width(self) -> int:
        return self.width("expert_feed_forward_length", "ffn_down_exps")


def _rope(model: _Model) -> Settings:
    kind = model.get("rope.scaling.type", str, "none")
    rope = {"rope_type": "default" if kind == "none" else kind, "rope_theta": model.get("rope.freq_base", float, 1e4)}
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"{model.file} scales its rotary embedding by {kind!r}; only linear and yarn can be read")
    if kind != "none":
        rope["factor"] = model.get("rope.scaling.factor", float)
    if kind == "yarn":
        original = model.size("rope.scaling.original_context_length", 0, least=0, most=1 << 31)
        rope["original_max_position_embeddings"] = original or model.size("context_length", most=1 << 31)
        names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}
        found = {name: model.get(f"rope.scaling.yarn_{key}", float, None) for name, key in names.items()}
        found["truncate"] = model.get("rope.scaling.yarn_truncate", bool, None)
        rope |= {name: value for name, value in found.items() if value is not None}
    return rope


def _partial_rope(model: _Model) -> Settings:
    share = model.size("rope.dimension_count", most=model.head_dim) / model.head_dim
    return _rope(model) | {"partial_rotary_factor": share}


def special_ids(file: GgufFile) -> Settings:
    vocabulary = Vocabulary(file, file.tensor("token_embd.weight").shape[0])
    ends = vocabulary.endings()
    eos = ends[0] if len(ends) == 1 else ends or None
    return {"bos_token_id": vocabulary.named("bos"), "eos_token_id": eos, "pad_token_id": vocabulary.named("padding")}


def _common(model: _Model) -> Settings:
    if model.heads % (key_heads := model.size("attention.head_count_kv", model.heads)):
        raise ValueError(f"{model.file} has {model.heads} attention heads, which {key_heads} key heads cannot share")
    return special_ids(model.file) | {
        "dtype": "bfloat16",
        "vocab_size": model.file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in model.file.tensors,
        "num_hidden_layers": model.layers,
        "max_position_embeddings": model.size("context_length", most=1 << 31),
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": key_heads,
        "num_experts_per_tok": model.size("expert_used_count", most=model.experts),
        "rms_norm_eps": model.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(model),
    }


def _qwen(model: _Model, has_shared_expert: bool = True) -> Settings:
    sizes = {"head_dim": model.head_dim, "num_experts": model.experts, "moe_intermediate_size": model.expert_width}
    if has_shared_expert:
        sizes["shared_expert_intermediate_size"] = model.width("expert_shared_feed_forward_length", "ffn_down_shexp")
    return sizes


def _qwen2(model: _Model) -> Settings:
    return _qwen(model) | {"model_type": "qwen2_moe", "qkv_bias": model.has_attention_bias, "norm_topk_prob": False}


def _qwen3(model: _Model) -> Settings:
    own = {"model_type": "qwen3_moe", "attention_bias": model.has_attention_bias, "norm_topk_prob": True}
    return _qwen(model, has_shared_expert=False) | own


def _qwen_hybrid(model: _Model) -> Settings:
    keys = model.size("ssm.group_count")
    if (values := model.size("ssm.time_step_rank")) % keys:
        raise ValueError(f"{model.file} has {values} value heads, which {keys} key heads cannot share")
    linear = [f"blk.{layer}.ssm_out.weight" in model.file.tensors for layer in range(model.layers)]
    return _qwen(model) | {
        "full_attention_interval": [*linear, False].index(False) + 1,  # llama.cpp's converter reads this.
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in linear],
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_value_head_dim": model.size("ssm.inner_size", least=values) // values,
        "attention_bias": model.has_attention_bias,
        "rope_parameters": _partial_rope(model),
    }


def _qwen3_next(model: _Model) -> Settings:
    return _qwen_hybrid(model) | {"model_type": "qwen3_next", "norm_topk_prob": True}


def _qwen3_5(model: _Model) -> Settings:
    if not model.get("ssm.v_head_reordered", bool, True):
        raise ValueError(f"{model.file} does not have its value heads in llama.cpp's order: see ssm.v_head_reordered")
    settings: Settings = _qwen_hybrid(model) | {"model_type": "qwen3_5_moe_text"}
    sections = model.get("rope.dimension_sections", list, of=int)[:3]
    settings["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    return settings


def _deepseek_routing(model: _Model) -> Settings:
    if model.experts % (groups := model.size("expert_group_count", 1, least=0) or 1):
        raise ValueError(f"{model.file} has {model.experts} experts, which do not make {groups} groups")
    return {
        "intermediate_size": model.size("feed_forward_length"),
        "moe_intermediate_size": model.expert_width,
        "first_k_dense_replace": model.size("leading_dense_block_count", 0, least=0),
        "n_routed_experts": model.experts,
        "n_shared_experts": model.size("expert_shared_count", least=0),
        "n_group": groups,
        "topk_group": model.size("expert_group_used_count", groups, least=0, most=groups) or groups,
        "routed_scaling_factor": model.get("expert_weights_scale", float, 0.0) or 1.0,
        "norm_topk_prob": model.get("expert_weights_norm", bool, False),
        # These configs announce one layer that predicts further tokens by default, and ours have none.
        "num_mtp_layers": 0,
        "num_nextn_predict_layers": 0,
    }


def _deepseek(model: _Model) -> Settings:
    """Kimi-K2 and GLM-4.7-Flash too, which compute what DeepSeek-V3 does.

    transformers does not read `scoring_func`, but llama.cpp's converter and other servers do. The converter also marks
    GLM's stop tokens only in a model of GLM's own type.
    """
    rotary = model.size("rope.dimension_count")
    # Files from before llama.cpp split kv_b_proj have the heads' true sizes under the plain names.
    ending = "_mla" if f"{model.prefix}attention.key_length_mla" in model.file.metadata else ""
    settings: Settings = _deepseek_routing(model) | {
        "num_key_value_heads": model.heads,
        "q_lora_rank": model.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": model.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": model.size(f"attention.key_length{ending}", least=rotary + 1) - rotary,
        "v_head_dim": model.size(f"attention.value_length{ending}"),
        "rope_parameters": _rope(model),
    }
    if mscale := round(10 * model.get("rope.scaling.yarn_log_multiplier", float, 0.0), 6):
        settings["rope_parameters"] |= {"mscale": mscale, "mscale_all_dim": mscale}
    softmax, sigmoid = 1, 2
    gating = model.get("expert_gating_func", int, 0) or (sigmoid if model.has("exp_probs_b.bias") else softmax)
    if gating == sigmoid:
        settings |= {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        if model.file.get("tokenizer.ggml.pre", str, None) == "glm4":
            kinds = ["sparse" if layer in model.sparse else "dense" for layer in range(model.layers)]
            settings |= {"model_type": "glm4_moe_lite", "mlp_layer_types": kinds}
        return settings
    if gating != softmax or settings["norm_topk_prob"]:
        raise ValueError(f"{model.file} has a router that is neither DeepSeek-V2's nor DeepSeek-V3's")
    method = "group_limited_greedy" if settings["n_group"] > 1 else "greedy"
    return settings | {"model_type": "deepseek_v2", "topk_method": method}


def _glm(model: _Model) -> Settings:
    return _deepseek_routing(model) | {
        "model_type": "glm4_moe",
        "head_dim": model.head_dim,
        "attention_bias": model.has_attention_bias,
        "use_qk_norm": model.has("attn_q_norm.weight"),
        "rope_parameters": _partial_rope(model),
    }


def _gpt_oss(model: _Model) -> Settings:
    rope = _rope(model)
    return {
        "model_type": "gpt_oss",
        "head_dim": model.head_dim,
        "num_local_experts": model.experts,
        "intermediate_size": model.expert_width,
        "sliding_window": model.size("attention.sliding_window"),
        # Early files do not say this, and it holds for both published models.
        "rope_parameters": ({"truncate": False} if rope["rope_type"] == "yarn" else {}) | rope,
    }


def _mixtral(model: _Model) -> Settings:
    sizes = {"num_local_experts": model.experts, "intermediate_size": model.size("feed_forward_length")}
    return sizes | {"model_type": "mixtral", "head_dim": model.head_dim}


def _olmoe(model: _Model) -> Settings:
    sizes = {"num_experts": model.experts, "intermediate_size": model.size("feed_forward_length")}
    return sizes | {"model_type": "olmoe", "attention_bias": model.has_attention_bias, "norm_topk_prob": False}


def _granite(model: _Model) -> Settings:
    settings = {
        "model_type": "granitemoe",
        "num_local_experts": model.experts,
        "intermediate_size": model.size("feed_forward_length"),
        "attention_bias": model.has_attention_bias,
        "attention_multiplier": model.get("attention.scale", float, 0.0) or model.head_dim**-0.5,
        "embedding_multiplier": model.get("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": model.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": model.get("logit_scale", float, 0.0) or 1.0,
    }
    if shared := model.size("expert_shared_feed_forward_length", 0, least=0):
        settings |= {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return settings


_READERS: dict[str, Callable[[_Model], Settings]] = {
    "qwen2moe": _qwen2, "qwen3moe": _qwen3, "qwen3next": _qwen3_next, "qwen35moe": _qwen3_5, "deepseek2": _deepseek,
    "glm4moe": _glm, "gpt-oss": _gpt_oss, "llama": _mixtral, "olmoe": _olmoe, "granitemoe": _granite,
}  # fmt: skip


def settings_of(file: GgufFile) -> Settings:
    if (kind := file.get("general.type", str, "model")) != "model":
        raise ValueError(f"{file} is not a model: its general.type is {kind!r}")
    if (architecture := file.get("general.architecture", str)) not in _READERS:
        known = ", ".join(_READERS)
        raise ValueError(f"{file} has the architecture {architecture!r}, and only these can be read: {known}")
    for key in file.metadata:
        if key.removeprefix(f"{architecture}.").startswith(_UNMATCHED):
            raise ValueError(f"{file} has the setting {key}, which transformers' model cannot follow")
    model = _Model(file, architecture)
    return _common(model) | _READERS[architecture](model)
