"""Tiny transformers MoE models with random weights, for tests. Nothing is downloaded.

Their sizes all differ (H 48, I 20, 2I 40, E 6, top-k 2), since equal ones hide transpositions.
"""

import dataclasses

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, LAYERS, VOCABULARY = 48, 20, 6, 2, 2, 272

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
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (TOP_K, "num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk"),
    (LAYERS, "num_hidden_layers num_layers"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (2, "num_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (2, "index_n_heads o_groups num_heads"),
    (24, "head_dim global_head_dim index_head_dim"),
    (16, "q_lora_rank kv_lora_rank o_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input"),
    (1, "n_group topk_group num_expert_group depth"),
    (0, "first_k_dense_replace num_dense_layers moe_layer_start_index pad_token_id bos_token_id"),
    (2, "eos_token_id"),
    (1024, "max_position_embeddings"),
]
_LATENT_ATTENTION = {"head_dim": 8}
_SPECIAL_CASES = {
    "deepseek_v2": _LATENT_ATTENTION,
    "gemma4_text": {"enable_moe_block": True},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe", "moe"], "num_hidden_layers": None},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
}


def tiny_config(model_type="qwen3_moe", **overrides):
    """The family's default config with tiny sizes; likewise its text and vision parts. None removes a setting."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for value, names in _SIZES for name in names.split() if name in fields}
    if config_class.sub_configs:
        default = config_class()
        for name in config_class.sub_configs:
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
    """A stock causal language model, in eval mode. The same arguments give the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = tiny_config(model_type, **overrides)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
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
