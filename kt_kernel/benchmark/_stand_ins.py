"""Random models around the layers of `kt-moe bench`: a published one's first layers, with their share of its head."""

import dataclasses
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from kt_kernel.benchmark._shapes import Shape


class _Published(NamedTuple):
    model_type: str
    layers: int
    vocabulary: int
    heads: int
    key_value_heads: int
    others: dict[str, Any]
    period: int = 1  # of the kinds of layer


_WIDE_HEADS = {"head_dim": 128}
_PUBLISHED = {
    "granite-1b": _Published("granitemoe", 24, 49152, 16, 8, {}),
    "olmoe-7b": _Published("olmoe", 16, 50304, 16, 16, {}),
    "deepseek-v2-lite": _Published("deepseek_v2", 27, 102400, 16, 16, {"q_lora_rank": None, "n_shared_experts": 2}),
    "qwen3-30b": _Published("qwen3_moe", 48, 151936, 32, 4, _WIDE_HEADS),
    "qwen3.5-35b": _Published("qwen3_5_moe_text", 40, 248320, 16, 2, {}, period=4),
    "mixtral-8x7b": _Published("mixtral", 32, 32000, 32, 8, {}),
    "glm-4.5-air": _Published("glm4_moe", 46, 151552, 96, 8, _WIDE_HEADS),
    "qwen3-235b": _Published("qwen3_moe", 94, 151936, 64, 4, _WIDE_HEADS),
    "deepseek-v3": _Published("deepseek_v3", 61, 129280, 128, 128, {}),
    "kimi-k2": _Published("deepseek_v3", 61, 163840, 64, 64, {"n_group": 1, "topk_group": 1}),
}


def _published(shape: Shape) -> _Published:
    """A custom shape gets Qwen3-30B's proportions."""
    groups = max(1, shape.hidden // 512)
    return _PUBLISHED.get(shape.name, _PUBLISHED["qwen3-30b"]._replace(heads=8 * groups, key_value_heads=groups))


def config_of(shape: Shape) -> PreTrainedConfig:
    model = _published(shape)
    config_class: Any = CONFIG_MAPPING[model.model_type]
    # Each family knows only some of these names.
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), shape.experts) | {
        "num_experts_per_tok": shape.top_k,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "moe_intermediate_size": shape.intermediate,
        "first_k_dense_replace": 0,
        "num_hidden_layers": model.period,
        "vocab_size": model.vocabulary * model.period // model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_value_heads,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    known = {field.name for field in dataclasses.fields(config_class)}
    return config_class(**{name: value for name, value in sizes.items() if name in known} | model.others)


def stand_in(shape: Shape, dtype: torch.dtype) -> PreTrainedModel:
    """A stock model. Each stack repeats one expert, so only the packed copy will fill memory."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config_of(shape), dtype=dtype)
    source = torch.Generator().manual_seed(0)

    def values(name: str, size: torch.Size) -> torch.Tensor:
        if len(size) == 1:
            return torch.ones(size, dtype=dtype)
        # Large embeddings keep the tokens distinct, and so the routing even.
        scale = 1 if "embed" in name else 0.02
        return torch.randn(size[-2:], generator=source).mul_(scale).to(dtype).expand(size)

    state = {name: values(name, parameter.shape) for name, parameter in model.named_parameters()}
    model.load_state_dict({n: t if ".experts." in n else t.contiguous() for n, t in state.items()}, False, assign=True)
    return model
