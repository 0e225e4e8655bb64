"""A tiny model of each architecture that llama.cpp shares with us, as its converter and its programs can take it."""

import torch
from llama_cpp_tools import GRANITE, convert_each
from tiny_models import tiny_model
from transformers import AutoTokenizer

_COMMON = {"vocab_size": 49160, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_HEADS = {"head_dim": 16}
_DELTA_NET = _HEADS | {"linear_num_value_heads": 4, "full_attention_interval": 2}
_ROPE_IN_SECTIONS = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_OF_GLM = ["[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>"]  # its converter looks these up
FAMILIES = {
    "qwen2_moe": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | {"rope_parameters": _ROPE_IN_SECTIONS},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "num_mtp_layers": 0,
        "scoring_func": "sigmoid",
    },
    "glm4_moe": _HEADS | {"first_k_dense_replace": 1, "num_mtp_layers": 0},
    "gpt_oss": {"intermediate_size": 32, "max_position_embeddings": 131072},
    "mixtral": _HEADS,
    "olmoe": {"num_key_value_heads": 4},
    "granitemoe": {"attention_multiplier": 0.25},
}


def write_tiny_checkpoints(folder, families):
    """Writes `folder/FAMILY` for each. `families` has their settings."""
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    tokenizer.add_tokens(_OF_GLM, special_tokens=True)
    for family, settings in families.items():
        tiny_model(family, dtype=torch.float32, **_COMMON | settings).save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
    return folder


def write_tiny_ggufs(folder, families=FAMILIES, outtype="f32"):
    """Writes the checkpoint `folder/FAMILY` for each, and `folder/FAMILY.gguf` with llama.cpp's converter."""
    write_tiny_checkpoints(folder, {family: FAMILIES[family] for family in families})
    options = {family: ["--no-mtp"] * ("linear_num_value_heads" in FAMILIES[family]) for family in families}
    convert_each({folder / family: ["--outtype", outtype, *options[family]] for family in families})
    return folder
