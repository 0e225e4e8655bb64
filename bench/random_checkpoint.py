"""A BF16 checkpoint with Qwen3-30B-A3B's layer sizes, a small vocabulary and random weights."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

SIZES = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 1024,
}
EXPERT_BYTES = 3 * SIZES["hidden_size"] * SIZES["moe_intermediate_size"] * 2


def _weights(name: str, shape: torch.Size) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    # Large embeddings keep the tokens distinct, so that the routing is even. Drawing every number would be slow.
    count, period = math.prod(shape), 2**21 + 1
    values = torch.randn(min(count, period)) * (1 if "embed" in name else 0.02)
    return values.bfloat16().repeat(math.ceil(count / period))[:count].view(shape)


def write_checkpoint(folder: Path, **sizes: int) -> None:
    """A shard for each layer, with the experts stacked: the layout that is hardest to read in small pieces."""
    config = Qwen3MoeConfig(**SIZES | sizes, norm_topk_prob=True, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in Qwen3MoeForCausalLM(config).state_dict().items()}
    file_of = {name: f"model-{''.join(filter(str.isdigit, name)) or 'rest'}.safetensors" for name in shapes}
    torch.manual_seed(0)
    for file in sorted(set(file_of.values())):
        save_file({name: _weights(name, shapes[name]) for name in shapes if file_of[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
