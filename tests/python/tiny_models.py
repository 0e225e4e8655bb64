"""Tiny transformers MoE models with random weights, for tests. Nothing is downloaded.

Their sizes all differ (H 48, I 20, 2I 40, E 6, top-k 2), since equal ones hide transpositions.
"""

import dataclasses

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, LAYERS, VOCABULARY = 48, 20, 6, 2, 2, 272

_AUTO_CLASSES = (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText, transformers.AutoModel)
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

# Each value, and the names that configs give it.
_SIZES = [
    (HIDDEN, "hidden_size out_hidden_size"),
    (INTERMEDIATE, "intermediate_size moe_intermediate_size expert_ffn_hidden_size"),
    (28, "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"),
    (28, "intermediate_size_mlp dense_intermediate_size ffn_hidden_size shared_experts_intermediate_size"),
    (28, "first_dense_intermediate_size mlp_only_intermediate_size projection_intermediate_size mlp_dim"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (TOP_K, "num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk"),
    (LAYERS, "num_hidden_layers num_layers"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (2, "num_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (2, "index_n_heads o_groups num_heads swa_num_attention_heads swa_num_key_value_heads"),
    (24, "head_dim swa_head_dim global_head_dim index_head_dim"),
    (16, "q_lora_rank kv_lora_rank o_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input"),
    (1, "n_group topk_group num_expert_group depth encoder_layers"),
    (0, "first_k_dense_replace num_dense_layers moe_layer_start_index pad_token_id bos_token_id"),
    (2, "eos_token_id"),
    (40, "d_model encoder_ffn_dim downsample_hidden_size"),
    ([8, HIDDEN], "downsample_channels"),
    (1024, "max_position_embeddings"),
]
_SPARSE = {"mlp_layer_types": ["sparse", "sparse"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_ATTENTION = "attention" if transformers.__version__.startswith("5.6.") else "full_attention"
_SPECIAL_CASES = {
    "bailing_hybrid": _HYBRID,
    "beam": _SPARSE,
    "deepseek_ocr2_text": _SPARSE,
    "deepseek_v2": {"head_dim": 8},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [INTERMEDIATE, 12], "hidden_size": 256},
    "flint": {"mlp_only_layers": []},
    "gemma4_text": {"enable_moe_block": True},
    "glm_moe_dsa": _SPARSE,
    "glm5_next_text": _SPARSE | {"qk_rope_head_dim": 0},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_state": 8},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "muse_spark_text": _SPARSE | {"moe_hidden_size": 36},
    "nemotron_h": {"layers_block_type": [_ATTENTION, "moe", "moe"], "num_hidden_layers": None},
    "qwen3_next": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "step3p5": _SPARSE | {"swiglu_limits": [0, 7]},
    "zaya": {"num_experts_per_tok": 1},
}
# The families with KDA or Mamba-2, in sizes that the scan takes. Older versions of their layers run stock.
SCANNED = {
    "kimi_linear": {},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"], "chunk_size": 16}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "mamba_chunk_size": 16}
    | {"hidden_size": 48, "mamba_expand": 8, "mamba_n_heads": 6, "mamba_d_state": 16},
}
if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
    SCANNED = {}
# With these, each indexer drops most keys of 90 tokens, and has enough heads that few scores are equal.
_INDEXED = {"index_topk": 24, "index_n_heads": 12}
SPARSE = {
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["moe"] * 3,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "sliding_window": 9,
        "partial_rotary_factor": 1 / 3,
        "index_topk": 6,
        "index_n_heads": 12,
    },
    "glm_moe_dsa": _INDEXED | {"indexer_types": ["full", "shared"]},
    "qwen4_moe_text": {
        "layer_types": ["linear_attention", "indexed_attention"],
        "indexer_budget": 24,
        "indexer_n_heads": 12,
        "indexer_head_dim": 24,
        "hc_lowrank": 10,
        "ple_layer_ids": [1],
        "ple_embed_dim": 32,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 4,
    },
    "deepseek_v32": _INDEXED,
}


def tiny_config(model_type="qwen3_moe", **overrides):
    """The family's default config with tiny sizes; likewise its text and vision parts. None removes a setting."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for value, names in _SIZES for name in names.split() if name in fields}
    if config_class.sub_configs:
        default = config_class()
        for name in config_class.sub_configs.keys() - overrides.keys():
            part = getattr(default, name, None)
            if part is not None and part.model_type in transformers.CONFIG_MAPPING:
                settings[name] = tiny_config(part.model_type).to_dict()
    settings |= _SPECIAL_CASES.get(model_type, {}) | overrides
    return config_class(**{name: value for name, value in settings.items() if value is not None})


def randomise(module, seed=0):
    """Weights that BF16 holds exactly, and large enough that the experts move the logits. Norms are left alone."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() > 1 and "norm" not in name:
                parameter.copy_((0.15 * torch.randn(parameter.shape, generator=generator)).bfloat16())
    return module


def tiny_model(model_type="qwen3_moe", *, dtype=torch.float32, seed=0, **overrides):
    """A stock model in eval mode, with the family's language head if it has one. The same seed gives the same one."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = tiny_config(model_type, **overrides)
        auto_class = next(auto for auto in _AUTO_CLASSES if type(config) in auto._model_mapping)
        model = auto_class.from_config(config, dtype=dtype, experts_implementation="eager")
    return randomise(model, seed).eval()


def tiny_tokenizer():
    """One token for each byte, so it reads any text. It has a chat template."""
    tokens = _SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=_CHAT_TEMPLATE
    )


def write_tiny_checkpoint(folder, model_type="qwen3_moe", *, max_shard_size="1GB", **options):
    """Saves `tiny_model(model_type, **options)` in its family's published layout, with a tokenizer."""
    tiny_model(model_type, **options).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def _layers(**kinds):
    return {"num_hidden_layers": len(next(iter(kinds.values())))} | kinds


_DENSE_FIRST = {"num_hidden_layers": 3, "first_k_dense_replace": 1}
_DENSE_THEN_SPARSE = ["dense", "sparse", "sparse"]
# What the published models have and `tiny_config` leaves out: a layer of every kind, and every part.
_EVERY_KIND = {
    "deepseek_v3": _DENSE_FIRST,
    "deepseek_v4": _layers(
        layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        mlp_layer_types=["hash_moe", "moe", "moe"],
    )
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}, "index_topk": 2},
    "ergo": _layers(layer_types=["sliding_attention", "sliding_attention", "full_attention"]),
    "gemma4_text": {"attention_k_eq_v": True},
    "granitemoehybrid": {"layer_types": ["linear_attention", _ATTENTION]},
    "glm4_moe": _DENSE_FIRST,
    "inkling2_text": _layers(layer_types=["hybrid_sliding", "hybrid_sliding", "hybrid"]),
    "inkling2_vision": {"text_hidden_size": HIDDEN, "hidden_size": 32, "projection_hidden_dim": 28},
    "llama4_text": _layers(no_rope_layers=[1, 1, 0], moe_layers=[1, 2]),
    "minimax_m3_vl_text": _layers(
        layer_types=["full_attention", "indexed_attention", "indexed_attention"], mlp_layer_types=_DENSE_THEN_SPARSE
    )
    | {"rotary_dim": 8, "index_block_size": 4, "index_topk_blocks": 2},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", _ATTENTION, "mlp", "moe"], "moe_latent_size": 36}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16},
}
_OPTIONAL_PARTS = {"gemma4": {"vision_config": "gemma4_vision"}}


def complete_config(model_type, **overrides):
    """Like `tiny_config`, with every kind of layer that the family's published models have, and their vision tower."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    default = config_class() if config_class.sub_configs else None
    parts = {name: part.model_type for name in config_class.sub_configs if (part := getattr(default, name, None))}
    parts |= _OPTIONAL_PARTS.get(model_type, {})
    parts = {
        name: complete_config(kind).to_dict() for name, kind in parts.items() if kind in transformers.CONFIG_MAPPING
    }
    return tiny_config(model_type, **parts | _EVERY_KIND.get(model_type, {}) | overrides)


def write_complete_checkpoint(folder, model_type, **overrides):
    """A model of `complete_config` as it is published, which is with its vision tower, and a tokenizer."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = complete_config(model_type, **overrides)
        candidates = transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM
        auto_class = next(auto for auto in candidates if type(config) in auto._model_mapping)
        model = randomise(auto_class.from_config(config, dtype=torch.float32, experts_implementation="eager"))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
