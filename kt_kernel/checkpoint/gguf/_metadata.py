"""Reads a GGUF file's settings, and gives those that many architectures share the names of transformers' configs."""

import math
from typing import Any

from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._vocabulary import Vocabulary

_MAX_SIZE = 1 << 20
_MAX_EXPERTS = 1 << 12

Settings = dict[str, Any]


class Metadata:
    """Reads the settings that begin with the architecture's name."""

    layers = 0  # not counting those that predict further tokens

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.prefix = file, f"{architecture}."
        blocks = self.size("block_count")
        self.layers = blocks - self.size("nextn_predict_layers", 0, least=0)
        # A file of DeepSeek-V4 may announce a predicting layer that it neither holds nor counts among its blocks.
        if architecture == "deepseek4" and f"blk.{self.layers}.nextn.eh_proj.weight" not in file.tensors:
            self.layers = blocks
        for layer in range(self.layers):
            file.tensor(f"blk.{layer}.{'hc_attn_norm' if architecture == 'qwen4exp' else 'attn_norm'}.weight")
        self.sparse = [layer for layer in range(self.layers) if f"blk.{layer}.ffn_gate_inp.weight" in file.tensors]
        if not self.sparse:
            raise ValueError(f"{file} holds a {architecture} model without routed experts: it has no ffn_gate_inp")
        self.experts = self.size("expert_count", most=_MAX_EXPERTS)
        self.chosen_experts = self.size("expert_used_count", most=self.experts)
        self.hidden, self.heads = self.size("embedding_length"), self.size("attention.head_count")
        self.head_dim = self.size("attention.key_length", self.hidden // self.heads)
        self.has_attention_bias = self.has("attn_q.bias", "attn_qkv.bias")

    def get(self, key: str, kind: type, default: object = ..., of: type | None = None) -> Any:
        """A file may give a number once for each layer, and all must then have the same."""
        if kind in (int, float) and isinstance(each := self.file.metadata.get(self.prefix + key), list):
            if len(set(each[: self.layers])) != 1:
                cause = f"is {each!r:.60}: it differs between layers, which transformers' model cannot follow"
                raise ValueError(f"the setting {self.prefix}{key} in {self.file} {cause}")
            value = self.file.get(self.prefix + key, list, of=kind)[0]
        else:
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

    def of_each_layer(self, key: str, kind: type) -> list[Any]:
        """The file may give one value for all of them."""
        if not isinstance(self.file.metadata.get(self.prefix + key), list):
            return self.layers * [self.get(key, kind)]
        if len(values := self.get(key, list, of=kind)) < self.layers:
            raise ValueError(f"{self.file} has {self.layers} layers, and {len(values)} entries in {self.prefix}{key}")
        return values[: self.layers]

    def in_each_layer(self, tensor: str) -> list[bool]:
        return [f"blk.{layer}.{tensor}" in self.file.tensors for layer in range(self.layers)]

    def key_heads(self, count: int | None = None) -> int:
        """By default, the file's one count for all layers."""
        count = self.size("attention.head_count_kv", self.heads) if count is None else count
        if count < 1 or self.heads % count:
            raise ValueError(f"{self.file} has {self.heads} attention heads, which {count} key heads cannot share")
        return count

    def has(self, *tensors: str) -> bool:
        """Whether any layer has one of these."""
        return any(any(self.in_each_layer(name)) for name in tensors)

    def width(self, key: str, tensor: str) -> int:
        """Early files lack some sizes, which the inputs of a down projection show."""
        return self.size(key, None) or self.file.tensor(f"blk.{self.sparse[0]}.{tensor}.weight").shape[-1]

    @property
    def expert_width(self) -> int:
        return self.width("expert_feed_forward_length", "ffn_down_exps")


def rotary(model: Metadata) -> Settings:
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


def partial_rotary(model: Metadata) -> Settings:
    share = model.size("rope.dimension_count", most=model.head_dim) / model.head_dim
    return rotary(model) | {"partial_rotary_factor": share}


def special_ids(file: GgufFile) -> Settings:
    vocabulary = Vocabulary(file, file.tensor("token_embd.weight").shape[0])
    ends = vocabulary.endings()
    eos = ends[0] if len(ends) == 1 else ends or None
    return {"bos_token_id": vocabulary.named("bos"), "eos_token_id": eos, "pad_token_id": vocabulary.named("padding")}


def shared_settings(model: Metadata) -> Settings:
    return special_ids(model.file) | {
        "dtype": "bfloat16",
        "vocab_size": model.file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in model.file.tensors,
        "num_hidden_layers": model.layers,
        "max_position_embeddings": model.size("context_length", most=1 << 31),
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
    }


def usual_settings(model: Metadata) -> Settings:
    """Nearly every family has these."""
    return {
        "num_key_value_heads": model.key_heads(),
        "num_experts_per_tok": model.chosen_experts,
        "rms_norm_eps": model.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rotary(model),
    }
