"""What llama.cpp calls each tensor of a transformers model."""

import re
from typing import Any

from kt_kernel.ops._packed import Projection

# llama.cpp's `general.architecture` for each `model_type`.
ARCHITECTURES = {
    "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe", "qwen3_next": "qwen3next",
    "qwen3_5_moe": "qwen35moe", "qwen3_5_moe_text": "qwen35moe",
    "deepseek_v2": "deepseek2", "deepseek_v3": "deepseek2", "kimi_k2": "deepseek2", "glm4_moe_lite": "deepseek2",
    "glm4_moe": "glm4moe", "gpt_oss": "gpt-oss", "mixtral": "llama", "olmoe": "olmoe",
    "granitemoe": "granitemoe", "granitemoeshared": "granitemoe",
    "nemotron_h": "nemotron_h_moe", "gemma4": "gemma4", "gemma4_text": "gemma4", "glm_moe_dsa": "glm-dsa",
    "kimi_linear": "kimi-linear", "deepseek_v4": "deepseek4",
    "qwen4_exp": "qwen4exp", "qwen4_exp_text": "qwen4exp", "qwen4_moe": "qwen4exp", "qwen4_moe_text": "qwen4exp",
}  # fmt: skip

# Qwen4's table of n-grams has this name too, although it belongs to one layer.
PER_LAYER_EMBEDDING = "per_layer_token_embd.weight"

# A key of these tables is a module, whose `.weight` and `.bias` keep those endings, or else the whole name of a tensor.
_OUTSIDE_LAYERS = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
    "embeddings": "token_embd", "norm_f": "output_norm",
    "embed_tokens_per_layer": "per_layer_token_embd", "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "hc_head.hc_fn": "output_hc_fn.weight", "hc_head.hc_base": "output_hc_base.weight",
    "hc_head.hc_scale": "output_hc_scale.weight",
    "hyper_connection_mixer.hc_norm": "output_hc_norm",
    "hyper_connection_mixer.input_mix_weight_down": "output_hc_down",
    "hyper_connection_mixer.input_mix_weight_up": "output_hc_up",
}  # fmt: skip
# The MoE block counts as `mlp`.
_IN_LAYERS = {
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a", "self_attn.q_a_layernorm": "attn_q_a_norm", "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_ba": "ssm_ba", "linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d", "linear_attn.norm": "ssm_norm", "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp", "mlp.router": "ffn_gate_inp", "mlp.router.layer": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.input_linear": "ffn_gate_up_shexp", "shared_mlp.output_linear": "ffn_down_shexp",
    "self_attn.sinks": "attn_sinks.weight", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias",
} | {
    f"mlp.{module}{projection}_proj": f"ffn_{projection}{ending}"
    for module, ending in (("", ""), ("shared_expert.", "_shexp"), ("shared_experts.", "_shexp"))
    for projection in ("gate", "up", "down")
}  # fmt: skip


def _within(module: str, prefix: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{module}.{name}": prefix + own for name, own in names.items()}


_NEMOTRON = {"norm": "attn_norm"} | _within("mixer", "", {
    "in_proj": "ssm_in", "conv1d": "ssm_conv1d", "dt_bias": "ssm_dt.bias", "A_log": "ssm_a", "D": "ssm_d",
    "norm": "ssm_norm", "out_proj": "ssm_out",
    "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "gate": "ffn_gate_inp", "gate.e_score_correction_bias": "exp_probs_b.bias",
    "shared_experts.up_proj": "ffn_up_shexp", "shared_experts.down_proj": "ffn_down_shexp",
    "fc1_latent_proj": "ffn_latent_down", "fc2_latent_proj": "ffn_latent_up",
})  # fmt: skip
_GEMMA = {
    "post_attention_layernorm": "post_attention_norm", "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm": "ffn_norm", "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm", "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp", "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "per_layer_input_gate": "inp_gate", "per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm",
}  # fmt: skip
_GLM_INDEXER = {"wq_b": "attn_q_b", "wk": "attn_k", "k_norm": "k_norm", "weights_proj": "proj"}
# The model joins the three convolutions, so these go by the names that its checkpoints have.
_KIMI = _within("self_attn", "ssm_", {
    "q_conv1d": "conv1d_q", "k_conv1d": "conv1d_k", "v_conv1d": "conv1d_v",
    "forget_gate.f_a_proj": "f_a", "forget_gate.f_b_proj": "f_b", "forget_gate.dt_bias": "dt.bias",
    "forget_gate.A_log": "a", "b_proj": "beta", "g_a_proj": "g_a", "g_b_proj": "g_b", "o_norm": "norm",
})  # fmt: skip
_COMPRESSOR = {"kv_proj": "kv", "gate_proj": "gate", "position_bias": "ape.weight", "kv_norm": "norm"}
_DEEPSEEK_MIXING = {part: f"{part}.weight" for part in ("fn", "base", "scale")}
_DEEPSEEK4 = {
    "self_attn.q_a_norm": "attn_q_a_norm", "self_attn.kv_proj": "attn_kv", "self_attn.kv_norm": "attn_kv_a_norm",
    "self_attn.o_a_proj": "attn_output_a", "self_attn.o_b_proj": "attn_output_b",
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
    "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
    **_within("self_attn.compressor", "attn_compressor_", _COMPRESSOR),
    **_within("self_attn.compressor.indexer", "indexer_compressor_", _COMPRESSOR),
    **_within("attn_hc", "hc_attn_", _DEEPSEEK_MIXING),
    **_within("ffn_hc", "hc_ffn_", _DEEPSEEK_MIXING),
}  # fmt: skip
_QWEN_MIXING = {
    "hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up", "block_inject_weight": "inject",
}  # fmt: skip
_QWEN4 = {
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm", "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "ple.key_proj": "ple_key", "ple.value_proj": "ple_value", "ple.conv1d": "ple_conv1d",
    "ple.norm_key": "ple_norm_key", "ple.norm_query": "ple_norm_query", "ple.norm_conv": "ple_norm_conv",
    **_within("attn_hyper_connection", "hc_attn_", _QWEN_MIXING),
    **_within("mlp_hyper_connection", "hc_ffn_", _QWEN_MIXING),
}  # fmt: skip
_SECOND_NORM = {"post_attention_layernorm": "post_attention_norm"}
# What an architecture adds to `_IN_LAYERS`, or names otherwise.
_OWN_NAMES = {
    "glm4moe": _SECOND_NORM, "gpt-oss": _SECOND_NORM, "qwen3next": _SECOND_NORM, "qwen35moe": _SECOND_NORM,
    "nemotron_h_moe": _NEMOTRON, "gemma4": _GEMMA, "glm-dsa": _within("self_attn.indexer", "indexer.", _GLM_INDEXER),
    "kimi-linear": _KIMI, "deepseek4": _DEEPSEEK4, "qwen4exp": _QWEN4,
}  # fmt: skip


def architecture_of(config: Any) -> str:
    if config.model_type not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"GGUF is not supported for {config.model_type} models, only for {known}")
    return ARCHITECTURES[config.model_type]


def experts_name(layer: int, projection: Projection | str) -> str:
    """Its `.weight` is `[experts, out, in]` in every architecture. A file may join gate and up, as "gate_up"."""
    return f"blk.{layer}.ffn_{projection}_exps"


def layer_of(name: str) -> int | None:
    """Of a tensor of the model, or of the file."""
    match = re.search(r"(?:^|\.)(?:layers|blk)\.(\d+)\.", name)
    return int(match[1]) if match else None


def _look_up(table: dict[str, str], name: str) -> str | None:
    module, _, ending = name.rpartition(".")
    return table.get(name) or (
        f"{table[module]}.{ending}" if module in table and ending in ("weight", "bias") else None
    )


def usual_name(config: Any, name: str) -> str | None:
    """Of the model's tensor `name`, before any is split or joined."""
    if (layer := layer_of(name)) is None:
        return _look_up(_OUTSIDE_LAYERS, re.sub(r"^(model\.|language_model\.)*", "", name))
    inner = name.partition(f"layers.{layer}.")[2].replace("block_sparse_moe.", "mlp.")
    own = _look_up(_OWN_NAMES.get(architecture_of(config), {}), inner) or _look_up(_IN_LAYERS, inner)
    return own and f"blk.{layer}.{own}"
