"""Tiny models with recurrent mixers, indexers or hyper-connections, written as their makers publish them.

llama.cpp's converter reads the published names and settings, which are not always those that transformers saves.
"""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers

_SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4}
_THREE = _SIZES | {"num_hidden_layers": 3, "rms_norm_eps": 1e-6}
_MLA = _THREE | {"num_key_value_heads": 4, "intermediate_size": 96, "kv_lora_rank": 32, "routed_scaling_factor": 1.5}
_MLA |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "first_k_dense_replace": 1, "qk_nope_head_dim": 12}
_NEMOTRON = _SIZES | {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "moe"]}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "conv_kernel": 3}
_NEMOTRON |= {"routed_scaling_factor": 2.5, "layer_norm_epsilon": 1e-3, "norm_eps": 1e-3, "num_nextn_predict_layers": 1}
_GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.375},
}
_GEMMA = _THREE | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "sliding_window": 5}
_GEMMA |= {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 7.0, "rope_parameters": _GEMMA_ROPE}
_GLM = _MLA | {"index_topk": 16, "index_head_dim": 128, "index_n_heads": 8, "q_lora_rank": 32}
_GLM |= {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid"}
_KDA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 3, "kda_layers": [1, 2], "full_attn_layers": [3]}
_KIMI = _MLA | {"linear_attn_config": _KDA, "moe_router_activation_func": "sigmoid"}
_KIMI |= {"layer_types": None, "q_lora_rank": None}
_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
_DEEPSEEK_PUBLISHED = {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "qk_rope_head_dim": 16}
_DEEPSEEK_PUBLISHED |= {"rope_scaling": _YARN, "rope_theta": 300.0, "compress_rope_theta": 2000.0}
_QWEN_LAYERS = ["linear_attention", "linear_attention", "full_attention"]
_QWEN_ROPE = {"rope_theta": 300.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN = _THREE | {"layer_types": _QWEN_LAYERS, "head_dim": 16, "rope_parameters": _QWEN_ROPE, "hc_count": 4}
_QWEN |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "hc_lowrank": 32}
_QWEN |= {"indexer_n_heads": 3, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_compress_ratio": 2}
_QWEN |= {"indexer_budget": 8, "ple_layer_ids": [2], "heads_per_ngram": 1, "ngram_vocab_size_base": 90, "seed": 5}
_QWEN |= {"split_ngram_parts": 4, "output_gate_type": "sigmoid", "full_attention_interval": 3}
# A name, the model's type, its settings, and the converter's options.
MODELS = {
    "nemotron-nano": ("nemotron_h", _NEMOTRON),
    "nemotron-super": ("nemotron_h", _NEMOTRON | {"moe_latent_size": 96}, "--fuse-qkv"),
    "gemma-4": (
        "gemma4_text",
        _GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gemma-4-per-layer": ("gemma4_text", _GEMMA, "--fuse-qkv"),
    "glm-5": ("glm_moe_dsa", _GLM),
    "glm-5.2": ("glm_moe_dsa", _GLM | {"indexer_types": ["full", "full", "shared"]}),
    "kimi-linear": ("kimi_linear", _KIMI),
    "deepseek-v4": (
        "deepseek_v4",
        _THREE
        | _DEEPSEEK_PUBLISHED
        | {"num_key_value_heads": 1, "head_dim": 64, "q_lora_rank": 32, "sliding_window": 5, "swiglu_limit": 1.5}
        | {"index_head_dim": 128, "index_n_heads": 8, "index_topk": 3, "hc_sinkhorn_iters": 4, "hc_eps": 1e-3},
    ),
    "qwen4": ("qwen4_exp_text", _QWEN),
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _model(name):
    """Every vector is random too, and FP16 holds every value."""
    model_type, settings, *_ = MODELS[name]
    model, generator = tiny_model(model_type, **copy.deepcopy(settings)), torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts, generator=generator).topk(2).indices)
        elif tensor.is_floating_point():
            noise = 0.2 * torch.randn(tensor.shape, generator=generator) if tensor.dim() == 1 else 0
            tensor.copy_((tensor + noise).bfloat16().half())
    return model


def _tokenizer(name):
    """One token for each byte, and the one merge without which llama.cpp refuses a vocabulary."""
    usual = tiny_tokenizer()
    if name.startswith("gemma"):
        tokens = ["<pad>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "t", "\u2581t"]
        tokens += [f"<unused{number}>" for number in range(10)]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        backend = Tokenizer(models.BPE(vocabulary, [("\u2581", "t")], byte_fallback=True))
        backend.normalizer = normalizers.Replace(" ", "\u2581")
        backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
        special = {f"{role}_token": f"<{role}>" for role in ("pad", "bos", "eos")}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=usual.chat_template, **special
        )
    usual.backend_tokenizer.model = models.BPE(usual.get_vocab() | {"it": len(usual)}, [("i", "t")])
    usual.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)  # which GLM must have
    return usual


def _as_deepseek_publishes(tensors):
    """Its experts are in MXFP4, so these get new values. Returns them, and the tensors to write."""
    values, published, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        own = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        own = own.replace(".attn.norm.", ".attn.kv_norm.")
        if ".experts." in name:
            codes = torch.randint(16, tensor.shape, generator=generator)
            values[name] = _E2M1[codes] / 16
            published[own] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
            published[own.replace(".weight", ".scale")] = torch.full_like(codes[:, ::32], 127 - 4, dtype=torch.uint8)
        else:  # The converter would not quantise a matrix of another type.
            published[own] = tensor.half() if tensor.is_floating_point() else tensor
    return values, published


def write_published(folder, name):
    """Writes `folder/NAME-source` for transformers, and `folder/NAME` for the converter."""
    source, published = folder / f"{name}-source", folder / name
    model = _model(name)
    for place in (source, published):
        model.save_pretrained(place)
        _tokenizer(name).save_pretrained(place)
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    if name == "deepseek-v4":
        values, own = _as_deepseek_publishes(tensors)
        save_file(own, published / "model.safetensors", {"format": "pt"})
        save_file(tensors | values, source / "model.safetensors.new", {"format": "pt"})
        (source / "model.safetensors.new").replace(source / "model.safetensors")
        del config["rope_parameters"]
        config |= _DEEPSEEK_PUBLISHED
    if name == "kimi-linear":  # transformers saves the dense layer under the name of a MoE block.
        own = {key.replace("layers.0.block_sparse_moe.", "layers.0.mlp."): tensor for key, tensor in tensors.items()}
        save_file(own, published / "model.safetensors", {"format": "pt"})
    if name == "qwen4":  # Given a model_type, transformers would rename the layers that the converter looks for.
        del config["model_type"]
        config["layer_types"] = _QWEN_LAYERS
    (published / "config.json").write_text(json.dumps(config))
