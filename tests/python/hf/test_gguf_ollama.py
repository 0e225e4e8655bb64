"""Ollama's own files, against the same weights in llama.cpp's layout."""

import struct

import numpy
import pytest
import torch
from hf_support import logits
from ollama_layout import as_ollama_writes_it
from tiny_gguf import VOCABULARY, draw, tokenizer_settings, write_file, write_gguf

import kt_kernel

_SETTINGS = {
    "block_count": 2, "context_length": 512, "embedding_length": 64, "feed_forward_length": 96,
    "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 8, "attention.sliding_window": 5,
    "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0, "rope.scaling.type": "yarn",
    "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 64,
    "expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 96,
}  # fmt: skip
_LINEAR = {
    "attn_q": (32, 64), "attn_k": (16, 64), "attn_v": (16, 64), "attn_output": (64, 32), "ffn_gate_inp": (3, 64),
    "ffn_gate_exps": (3, 96, 64), "ffn_up_exps": (3, 96, 64), "ffn_down_exps": (3, 64, 96),
}  # fmt: skip


def gpt_oss():
    """Its settings and tensors in llama.cpp's layout."""
    shapes = {"token_embd.weight": (VOCABULARY, 64), "output.weight": (VOCABULARY, 64), "output_norm.weight": (64,)}
    for layer in ("blk.0", "blk.1"):
        shapes |= {f"{layer}.{name}.weight": (64,) for name in ("attn_norm", "post_attention_norm")}
        shapes |= {f"{layer}.{name}.weight": shape for name, shape in (_LINEAR | {"attn_sinks": (4,)}).items()}
        shapes |= {f"{layer}.{name}.bias": shape[:-1] for name, shape in _LINEAR.items()}
    tensors = {}
    for name, shape in shapes.items():
        kind = "MXFP4" if len(shape) == 3 else "BF16"
        tensors[name] = draw(kind, torch.Size(shape), 0.1, len(tensors))[0].numpy(), kind
    own = {f"gpt-oss.{key}": value for key, value in _SETTINGS.items()}
    return {"general.architecture": "gpt-oss"} | own | tokenizer_settings(), tensors


def write_as_at_first(path, settings, tensors):
    """Ollama's first gpt-oss files have the published checkpoint's tensors and bytes, under the type number 4."""
    for layer in ("blk.0", "blk.1"):
        for ending, unit in (("weight", 34), ("bias", 2)):
            parts = [tensors.pop(f"{layer}.attn_{part}.{ending}")[0] for part in "qkv"]
            tensors[f"{layer}.attn_qkv.{ending}"] = numpy.concatenate(parts), "BF16"
            (gate, kind), (up, _) = (tensors.pop(f"{layer}.ffn_{part}_exps.{ending}") for part in ("gate", "up"))
            both = numpy.stack([gate.reshape(3, 96, unit), up.reshape(3, 96, unit)], 2)
            tensors[f"{layer}.ffn_gate_up_exps.{ending}"] = both.reshape((3, 192, 34) if unit > 2 else (3, -1)), kind
    stacks = [name for name, (_, kind) in tensors.items() if kind == "MXFP4"]
    for name in stacks:
        blocks = tensors[name][0].reshape(-1, 17).copy()
        codes = numpy.concatenate([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], 1)
        blocks[:, 1:] = codes[:, ::2] | codes[:, 1::2] << 4
        tensors[name] = blocks.reshape(tensors[name][0].shape), "MXFP4"
    data = bytearray(write_file(path, settings, tensors).read_bytes())
    for name in stacks:
        struct.pack_into("<I", data, data.index(name.encode()) + len(name) + 4 + 3 * 8, 4)
    path.write_bytes(data)


@pytest.mark.parametrize("write", [write_file, write_as_at_first])
def test_ollamas_gpt_oss_has_the_weights_and_the_logits_of_llama_cpps(tmp_path, write):
    usual = kt_kernel.from_pretrained(write_file(tmp_path / "usual.gguf", *gpt_oss()), threads=1)
    write(blob := tmp_path / "sha256-0123", *as_ollama_writes_it(*gpt_oss(), "gptoss"))
    for weights in ("bf16", "auto"):
        model = kt_kernel.from_pretrained(blob, threads=1, weights=weights)
        assert all(torch.equal(model.state_dict()[name], weight) for name, weight in usual.state_dict().items())
    assert torch.equal(logits(model), logits(usual))
    # Only gpt-4o's pre-tokenizer cuts before a capital.
    words = kt_kernel.load_gguf_tokenizer(blob).backend_tokenizer.pre_tokenizer.pre_tokenize_str("itIs1234")
    assert [word for word, _ in words] == ["it", "Is", "123", "4"]


def test_a_list_of_key_heads_is_refused_if_the_layers_differ(tmp_path):
    write_gguf(tmp_path / "blob", settings={"qwen3moe.attention.head_count_kv": [2, 2]})
    assert kt_kernel.from_pretrained(tmp_path / "blob", threads=1).config.num_key_value_heads == 2
    write_gguf(tmp_path / "blob", settings={"qwen3moe.attention.head_count_kv": [2, 4]})
    with pytest.raises(ValueError, match=r"head_count_kv in .*blob is \[2, 4\]"):
        kt_kernel.from_pretrained(tmp_path / "blob", threads=1)
