"""The config.json that a GGUF file was converted from, as far as the file tells. Gaps are filled as llama.cpp does."""

import math
from collections.abc import Callable

import torch

from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._metadata import (
    Metadata,
    Settings,
    partial_rotary,
    rotary,
    shared_settings,
    usual_settings,
)
from kt_kernel.checkpoint.gguf._names import PER_LAYER_EMBEDDING

# Keys, or their beginnings, that change what llama.cpp computes in a way that these models in transformers cannot.
_UNMATCHED = (
    "attention.temperature_", "rope.scaling.yarn_ext_factor", "attention.clamp_kqv", "attention.causal",
    "prism.hadamard.version",
)  # fmt: skip
_SOFTMAX, _SIGMOID, _ROOT_OF_SOFTPLUS = 1, 2, 4  # the values of `expert_gating_func`
# The kind of a DeepSeek-V4 layer, by the number of keys that it compresses into one.
_COMPRESSING = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


def _qwen(model: Metadata, has_shared_expert: bool = True) -> Settings:
    sizes = {"head_dim": model.head_dim, "num_experts": model.experts, "moe_intermediate_size": model.expert_width}
    if has_shared_expert:
        sizes["shared_expert_intermediate_size"] = model.width("expert_shared_feed_forward_length", "ffn_down_shexp")
    return usual_settings(model) | sizes


def _qwen2(model: Metadata) -> Settings:
    return _qwen(model) | {"model_type": "qwen2_moe", "qkv_bias": model.has_attention_bias, "norm_topk_prob": False}


def _qwen3(model: Metadata) -> Settings:
    own = {"model_type": "qwen3_moe", "attention_bias": model.has_attention_bias, "norm_topk_prob": True}
    return _qwen(model, has_shared_expert=False) | own


def _qwen_hybrid(model: Metadata) -> Settings:
    keys = model.size("ssm.group_count")
    if (values := model.size("ssm.time_step_rank")) % keys:
        raise ValueError(f"{model.file} has {values} value heads, which {keys} key heads cannot share")
    linear = model.in_each_layer("ssm_out.weight")
    return _qwen(model) | {
        "full_attention_interval": [*linear, False].index(False) + 1,  # llama.cpp's converter reads this.
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in linear],
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_value_head_dim": model.size("ssm.inner_size", least=values) // values,
        "attention_bias": model.has_attention_bias,
        "rope_parameters": partial_rotary(model),
    }


def _qwen3_next(model: Metadata) -> Settings:
    return _qwen_hybrid(model) | {"model_type": "qwen3_next", "norm_topk_prob": True}


def _qwen3_5(model: Metadata) -> Settings:
    if not model.get("ssm.v_head_reordered", bool, True):
        raise ValueError(f"{model.file} does not have its value heads in llama.cpp's order: see ssm.v_head_reordered")
    settings: Settings = _qwen_hybrid(model) | {"model_type": "qwen3_5_moe_text"}
    sections = model.get("rope.dimension_sections", list, of=int)[:3]
    settings["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    return settings


def _qwen4_ngrams(model: Metadata) -> Settings:
    if not (layers := model.get("ple.layers", list, [], of=int)):
        return {}
    if len(layers) > 1:
        raise ValueError(f"{model.file} has n-gram embeddings in {len(layers)} layers, and the format allows one")
    size, heads = model.size("ple.ngram_size", least=2, most=16), model.size("ple.heads_per_ngram", most=64)
    table = model.file.tensor(PER_LAYER_EMBEDDING)
    rows, width = table.num_rows, table.shape[-1]
    sizes, offsets = (model.get(f"ple.{key}", list, of=int) for key in ("head_vocab_sizes", "head_offsets"))
    ends = [offset + count for offset, count in zip(offsets, sizes, strict=False)]
    if not ends or min(sizes) < 1 or min(offsets) < 0 or max(ends) > rows:
        raise ValueError(f"{model.file} has n-gram heads that do not lie within the {rows:,} rows of their table")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": (size - 1) * heads * width,
        "ple_conv_kernel_size": model.size("ple.conv_kernel"),
        "ngram_size": size,
        "heads_per_ngram": heads,
        "ngram_vocab_size_base": sizes[0],
        # The file does not say how the table was padded or cut. These give it its rows, in parts of one size.
        "make_ngram_vocab_size_divisible_by": 128 if rows == -(-max(ends) // 128) * 128 else rows,
        "split_ngram_parts": math.gcd(rows, 512),
        "eos_token_id": model.size("ple.eos_token_id", least=0, most=1 << 24),  # No n-gram reaches across this token.
    }


def _qwen4(model: Metadata) -> Settings:
    settings = _qwen3_5(model)
    ratios = zip(model.of_each_layer("attention.compress_ratios", int), settings["layer_types"], strict=True)
    if len(found := {ratio for ratio, kind in ratios if kind == "full_attention"}) > 1:
        raise ValueError(f"{model.file} has several compress_ratios, which transformers' model cannot follow")
    # Without a ratio, llama.cpp attends to every key. So does an indexer whose budget is the whole context.
    ratio = max(found, default=0)
    return settings | _qwen4_ngrams(model) | {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": model.size("hyper_connection.count", least=2, most=64),
        "hc_lowrank": model.size("hyper_connection.low_rank"),
        "indexer_n_heads": model.size("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": model.size("attention.indexer.key_length"),
        "indexer_budget": model.size("attention.indexer.top_k" if ratio else "context_length", most=1 << 31),
        "indexer_compress_ratio": ratio or 1,
    }  # fmt: skip


def _deepseek_routing(model: Metadata) -> Settings:
    if model.experts % (groups := model.size("expert_group_count", 1, least=0) or 1):
        raise ValueError(f"{model.file} has {model.experts} experts, which do not make {groups} groups")
    return {
        "moe_intermediate_size": model.expert_width,
        "num_experts_per_tok": model.chosen_experts,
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


def _dense_first(model: Metadata) -> Settings:
    """DeepSeek's routing, in a model that begins with dense layers."""
    return usual_settings(model) | _deepseek_routing(model) | {
        "intermediate_size": model.size("feed_forward_length"),
        "first_k_dense_replace": model.size("leading_dense_block_count", 0, least=0),
    }  # fmt: skip


def _require_gating(model: Metadata, wanted: int) -> None:
    if (found := model.get("expert_gating_func", int, 0)) not in (0, wanted):
        raise ValueError(f"{model.file} has the expert_gating_func {found}, which transformers' model cannot follow")


def _mlp_kinds(model: Metadata) -> list[str]:
    return ["sparse" if layer in model.sparse else "dense" for layer in range(model.layers)]


def _latent_attention(model: Metadata) -> Settings:
    rotated = model.size("rope.dimension_count")
    # Files from before llama.cpp split kv_b_proj have the heads' true sizes under the plain names.
    ending = "_mla" if f"{model.prefix}attention.key_length_mla" in model.file.metadata else ""
    settings: Settings = _dense_first(model) | {
        "num_key_value_heads": model.heads,
        "q_lora_rank": model.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": model.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": model.size(f"attention.key_length{ending}", least=rotated + 1) - rotated,
        "v_head_dim": model.size(f"attention.value_length{ending}"),
    }
    if mscale := round(10 * model.get("rope.scaling.yarn_log_multiplier", float, 0.0), 6):
        settings["rope_parameters"] |= {"mscale": mscale, "mscale_all_dim": mscale}
    return settings


def _deepseek(model: Metadata) -> Settings:
    """Kimi-K2 and GLM-4.7-Flash too, which compute what DeepSeek-V3 does.

    transformers does not read `scoring_func`, but llama.cpp's converter and other servers do. The converter also marks
    GLM's stop tokens only in a model of GLM's own type.
    """
    settings = _latent_attention(model)
    gating = model.get("expert_gating_func", int, 0) or (_SIGMOID if model.has("exp_probs_b.bias") else _SOFTMAX)
    if gating == _SIGMOID:
        settings |= {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        if model.file.get("tokenizer.ggml.pre", str, None) == "glm4":
            settings |= {"model_type": "glm4_moe_lite", "mlp_layer_types": _mlp_kinds(model)}
        return settings
    if gating != _SOFTMAX or settings["norm_topk_prob"]:
        raise ValueError(f"{model.file} has a router that is neither DeepSeek-V2's nor DeepSeek-V3's")
    method = "group_limited_greedy" if settings["n_group"] > 1 else "greedy"
    return settings | {"model_type": "deepseek_v2", "topk_method": method}


def _indexer(model: Metadata) -> Settings:
    return {
        "index_n_heads": model.size("attention.indexer.head_count"),
        "index_head_dim": model.size("attention.indexer.key_length"),
        "index_topk": model.size("attention.indexer.top_k"),
    }


def _glm5(model: Metadata) -> Settings:
    _require_gating(model, _SIGMOID)
    if f"{model.prefix}attention.indexer.types" in model.file.metadata:
        indexes = model.of_each_layer("attention.indexer.types", bool)
    else:  # llama.cpp knows GLM-5.2, where four layers share an indexer, by its longer context.
        shares = model.size("context_length", most=1 << 31) >= 1 << 20
        indexes = [not shares or layer < 2 or layer % 4 == 2 for layer in range(model.layers)]
    return _latent_attention(model) | _indexer(model) | {
        "model_type": "glm_moe_dsa",
        "scoring_func": "sigmoid",
        "mlp_layer_types": _mlp_kinds(model),
        "indexer_types": ["full" if own else "shared" for own in indexes],
    }  # fmt: skip


def _kimi_linear(model: Metadata) -> Settings:
    """llama.cpp's converter reads `linear_attn_config` and `moe_router_activation_func`."""
    _require_gating(model, _SIGMOID)
    settings, linear = _latent_attention(model), model.in_each_layer("ssm_a")
    del settings["rope_parameters"], settings["n_routed_experts"]
    return settings | {
        "model_type": "kimi_linear",
        "num_local_experts": model.experts,
        "norm_topk_prob": True,
        "moe_router_activation_func": "sigmoid",
        "mlp_layer_types": _mlp_kinds(model),
        "linear_attn_config": {
            "num_heads": model.heads,
            "head_dim": model.size("kda.head_dim"),
            "short_conv_kernel_size": model.size("ssm.conv_kernel"),
            "kda_layers": [number for number, is_linear in enumerate(linear, 1) if is_linear],
            "full_attn_layers": [number for number, is_linear in enumerate(linear, 1) if not is_linear],
        },
    }


def _deepseek4(model: Metadata) -> Settings:
    _require_gating(model, _ROOT_OF_SOFTPLUS)
    ratios, limit = model.of_each_layer("attention.compress_ratios", int), model.get("swiglu_clamp_exp", float)
    if unknown := set(ratios) - _COMPRESSING.keys():
        raise ValueError(f"{model.file} compresses its keys by {min(unknown)}, and only 0, 4 and 128 can be read")
    if model.get("swiglu_clamp_shexp", float, limit) != limit or not model.get("expert_weights_norm", bool):
        raise ValueError(f"{model.file} clamps or weighs its experts in a way that transformers' model cannot follow")
    # Only the layers that compress their keys scale the rotary embedding, and they do not scale its amplitude.
    rope, hashed = partial_rotary(model), model.size("hash_layer_count", least=0)
    plain = {"rope_type": "default"} | {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    rope["rope_theta"] = model.get("attention.compress_rope_freq_base", float)
    rope |= {"attention_factor": 1.0} if rope["rope_type"] == "yarn" else {}
    return usual_settings(model) | _deepseek_routing(model) | _indexer(model) | {
        "model_type": "deepseek_v4",
        "layer_types": [_COMPRESSING[ratio] for ratio in ratios],
        "mlp_layer_types": ["hash_moe" if layer < hashed else "moe" for layer in range(model.layers)],
        "swiglu_limit": limit,
        "head_dim": model.head_dim,
        "q_lora_rank": model.size("attention.q_lora_rank"),
        "o_groups": model.size("attention.output_group_count"),
        "o_lora_rank": model.size("attention.output_lora_rank"),
        "sliding_window": model.size("attention.sliding_window"),
        "hc_mult": model.size("hyper_connection.count", most=64),
        "hc_sinkhorn_iters": model.size("hyper_connection.sinkhorn_iterations", most=1024),
        "hc_eps": model.get("hyper_connection.epsilon", float),
        "partial_rotary_factor": plain["partial_rotary_factor"],
        "rope_theta": plain["rope_theta"],
        "compress_rope_theta": rope["rope_theta"],
        "rope_parameters": {"main": plain, "compress": rope},
    }  # fmt: skip


def _nemotron(model: Metadata) -> Settings:
    heads, mamba = model.size("ssm.time_step_rank"), model.in_each_layer("ssm_in.weight")
    mixers = ["linear_attention" if is_mamba else "full_attention" for is_mamba in mamba]
    epsilon = model.get("attention.layer_norm_rms_epsilon", float, None)
    epsilon = epsilon or model.get("attention.layer_norm_epsilon", float)
    return _deepseek_routing(model) | {
        "model_type": "nemotron_h",
        "layers_block_type": ["moe" if layer in model.sparse else mixer for layer, mixer in enumerate(mixers)],
        "layer_norm_epsilon": epsilon,
        "norm_eps": epsilon,  # llama.cpp's converter reads this.
        "num_key_value_heads": model.key_heads(),
        "head_dim": model.head_dim,
        "mamba_num_heads": heads,
        "mamba_head_dim": model.size("ssm.inner_size", least=heads) // heads,
        "ssm_state_size": model.size("ssm.state_size"),
        "n_groups": model.size("ssm.group_count", most=heads),
        "conv_kernel": model.size("ssm.conv_kernel"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "intermediate_size": model.expert_width,
        "moe_shared_expert_intermediate_size": model.width("expert_shared_feed_forward_length", "ffn_down_shexp"),
        "moe_latent_size": model.size("moe_latent_size", 0, least=0) or None,
    }


def _rotated_share(file: GgufFile) -> float:
    """Of a head in Gemma's layers of full attention. The file divides the other frequencies by a huge number."""
    tensor = file.tensor("rope_freqs.weight")
    tensor.require_readable()
    divisors = tensor.values(range(1), torch.float32)[0]
    if (divisors[(rotated := int((divisors <= 1).sum())) :] < 1e20).any():
        raise ValueError(f"{tensor} scales frequencies in a way that transformers' model cannot follow")
    return rotated / len(divisors)


def _gemma(model: Metadata) -> Settings:
    slides = model.of_each_layer("attention.sliding_window_pattern", bool)
    if slides[-1]:
        raise ValueError(f"{model.file} ends with a sliding window, which transformers' model cannot follow")
    key_heads, full = model.of_each_layer("attention.head_count_kv", int), slides.index(False)
    rope = rotary(model) | {"rope_type": "proportional", "partial_rotary_factor": _rotated_share(model.file)}
    sliding_rope = {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", float, 1e4)}
    return {
        "model_type": "gemma4_text",
        "enable_moe_block": True,
        "num_experts": model.experts,
        "top_k_experts": model.chosen_experts,
        "moe_intermediate_size": model.expert_width,
        "intermediate_size": model.size("feed_forward_length"),
        "rms_norm_eps": model.get("attention.layer_norm_rms_epsilon", float),
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        "sliding_window": model.size("attention.sliding_window"),
        "head_dim": model.size("attention.key_length_swa"),
        "global_head_dim": model.head_dim,
        "num_key_value_heads": model.key_heads(key_heads[slides.index(any(slides))]),
        "num_global_key_value_heads": model.key_heads(key_heads[full]),
        "attention_k_eq_v": not any(model.in_each_layer(f"attn_{part}.weight")[full] for part in ("v", "qkv")),
        "num_kv_shared_layers": model.size("attention.shared_kv_layers", 0, least=0, most=model.layers),
        "hidden_size_per_layer_input": model.size("embedding_length_per_layer_input", least=0),
        "vocab_size_per_layer_input": model.file.tensor("token_embd.weight").shape[0],
        "final_logit_softcapping": model.get("final_logit_softcapping", float, 30.0) or None,
        "rope_parameters": {"sliding_attention": sliding_rope, "full_attention": rope},
    }


def _glm(model: Metadata) -> Settings:
    return _dense_first(model) | {
        "model_type": "glm4_moe",
        "head_dim": model.head_dim,
        "attention_bias": model.has_attention_bias,
        "use_qk_norm": model.has("attn_q_norm.weight"),
        "rope_parameters": partial_rotary(model),
    }


def _gpt_oss(model: Metadata) -> Settings:
    rope = rotary(model)
    return usual_settings(model) | {
        "model_type": "gpt_oss",
        "head_dim": model.head_dim,
        "num_local_experts": model.experts,
        "intermediate_size": model.expert_width,
        "sliding_window": model.size("attention.sliding_window"),
        # Early files do not say this, and it holds for both published models.
        "rope_parameters": ({"truncate": False} if rope["rope_type"] == "yarn" else {}) | rope,
    }


def _mixtral(model: Metadata) -> Settings:
    sizes = {"num_local_experts": model.experts, "intermediate_size": model.size("feed_forward_length")}
    return usual_settings(model) | sizes | {"model_type": "mixtral", "head_dim": model.head_dim}


def _olmoe(model: Metadata) -> Settings:
    sizes = {"num_experts": model.experts, "intermediate_size": model.size("feed_forward_length")}
    own = {"model_type": "olmoe", "attention_bias": model.has_attention_bias, "norm_topk_prob": False}
    return usual_settings(model) | sizes | own


def _granite(model: Metadata) -> Settings:
    settings = usual_settings(model) | {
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


_READERS: dict[str, Callable[[Metadata], Settings]] = {
    "qwen2moe": _qwen2, "qwen3moe": _qwen3, "qwen3next": _qwen3_next, "qwen35moe": _qwen3_5, "deepseek2": _deepseek,
    "glm4moe": _glm, "gpt-oss": _gpt_oss, "llama": _mixtral, "olmoe": _olmoe, "granitemoe": _granite,
    "nemotron_h_moe": _nemotron, "gemma4": _gemma, "glm-dsa": _glm5, "kimi-linear": _kimi_linear,
    "deepseek4": _deepseek4, "qwen4exp": _qwen4,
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
    model = Metadata(file, architecture)
    return shared_settings(model) | _READERS[architecture](model)
