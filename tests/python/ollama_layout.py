"""Turns what llama.cpp's converter writes into what Ollama's does, as the `convert` package of its source has it."""

import numpy

_BESIDE = {name: (numpy.zeros((2, 32), numpy.uint8), "F32") for name in ("v.blk.0.attn_q.weight", "mtp.fc.weight")}


def _gpt_oss(settings, tensors):
    for key in [key for key in settings if key.startswith("rope.scaling.yarn_")]:
        del settings[key]
    del settings["rope.scaling.type"], settings["expert_feed_forward_length"]
    names = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
    for usual, own in names.items():
        tensors = {name.replace(usual, own): tensor for name, tensor in tensors.items()}
    return tensors


def _glm(settings, tensors):
    """The heads' sizes and the latent's have each other's keys."""
    for key in ("attention.key_length", "attention.value_length"):
        settings[key], settings[f"{key}_mla"] = settings[f"{key}_mla"], settings[key]
    settings |= {"attention.head_count_kv": settings["attention.head_count"], "expert_gating_func": 2}
    return tensors


def _qwen(settings, tensors):
    is_full = [f"blk.{layer}.attn_output.weight" in tensors for layer in range(settings["block_count"])]
    settings["attention.head_count_kv"] = [settings["attention.head_count_kv"] * full for full in is_full]
    settings["feed_forward_length"] = 0
    if sections := settings.get("rope.dimension_sections"):
        settings |= {"rope.dimension_sections": sections[:3], "ssm.v_head_reordered": True, "vision.block_count": 1}
    return {name.replace("ssm_dt.bias", "ssm_dt"): tensor for name, tensor in tensors.items()} | _BESIDE


def as_ollama_writes_it(settings, tensors, architecture):
    prefix = settings["general.architecture"] + "."
    own = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    tensors = {"gptoss": _gpt_oss, "glm4moelite": _glm}.get(architecture, _qwen)(own, tensors)
    general = {key: value for key, value in settings.items() if not key.startswith(prefix)}
    general |= {"general.architecture": architecture, "tokenizer.ggml.pre": "default"}
    return general | {f"{architecture}.{key}": value for key, value in own.items()}, tensors
