"""A tiny Qwen3-MoE as a GGUF file, written by the `gguf` package, and the stock model that has its values."""

import gguf
import numpy
import torch
from gguf_blocks import dequantise, random_rows
from tiny_models import tiny_model, tiny_tokenizer

from kt_kernel.checkpoint.gguf._file import GgufFile

HIDDEN, INTERMEDIATE, EXPERTS, VOCABULARY = 256, 512, 3, 272
# Of gate, up and down, in each layer.
MIXED = (("Q4_K", "Q5_0", "Q6_K"), ("F16", "IQ4_XS", "BF16"))
_SETTINGS = {
    "block_count": 2, "context_length": 1024, "embedding_length": HIDDEN, "feed_forward_length": 20,
    "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 8,
    "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0,
    "expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": INTERMEDIATE,
}  # fmt: skip
_DENSE_TYPES = {"token_embd": "Q3_K", "output": "Q8_0", "attn_q": "Q2_K", "attn_v": "MXFP4", "attn_output": "Q4_0"}


def draw(kind, shape, size, seed):
    """The bytes and the values of a tensor."""
    if kind in ("F32", "F16", "BF16"):
        values = size * torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + (len(shape) == 1)
        values = values.to({"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind])
        return values.view(torch.uint8), values.float()
    rows = random_rows(kind, shape[:-1].numel(), shape[-1], size, seed)
    return rows.view(*shape[:-1], -1), dequantise(rows, kind).view(shape)


def tokenizer_settings():
    tokenizer = tiny_tokenizer()
    tokens = [*tokenizer.convert_ids_to_tokens(range(len(tokenizer))), "it", "is"]
    unused = VOCABULARY - len(tokens)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{number}]" for number in range(unused)],
        "tokenizer.ggml.token_type": 3 * [3] + (len(tokens) - 3) * [1] + unused * [5],
        "tokenizer.ggml.merges": ["i t", "i s"],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.padding_token_id": 0,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def write_file(path, settings, tensors, **splitting):
    """`tensors` is {name: (bytes, type)}. A setting of None is left out."""
    writer = gguf.GGUFWriter(path, settings["general.architecture"], **splitting)
    for key, value in settings.items():
        if value is not None and key != "general.architecture":
            is_count = type(value) is int and value >= 0  # llama.cpp wants these unsigned.
            is_wide = type(value) is list and any(type(one) is int and one >= 1 << 31 for one in value)
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind, gguf.GGUFValueType.UINT64 if is_wide else None)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_file(path):
    """The settings and the tensors, as `write_file` takes them."""
    file, tensors = GgufFile(path), {}  # The package's reader takes seconds over a vocabulary.
    for name, tensor in file.tensors.items():
        data = numpy.fromfile(path, numpy.uint8, tensor.nbytes, offset=tensor.offset)
        tensors[name] = data.reshape(*tensor.shape[:-1], -1), tensor.dtype_code
    return file.metadata, tensors


def write_gguf(
    path, types=MIXED, settings=None, edit=None, architecture="qwen3moe", dense=_DENSE_TYPES, head_dim=8, **splitting
):
    """Returns the stock model. `edit(tensors)` may change {name: (bytes, type)}; a setting of None is left out."""
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INTERMEDIATE, "num_experts": EXPERTS, "head_dim": head_dim}
    rope = {"rope_type": "default", "rope_theta": 500.0}
    stock = tiny_model(**sizes, num_attention_heads=4, rms_norm_eps=1e-5, norm_topk_prob=True, rope_parameters=rope)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 2), {}
    for name, weight in stock.state_dict().items():
        if ".experts." in name:
            layer = int(name.split(".")[2])
            parts = {"down": weight} if "down" in name else dict(zip(("gate", "up"), weight.chunk(2, 1), strict=True))
            kinds = dict(zip(("gate", "up", "down"), types[layer], strict=True))
            places = [(f"blk.{layer}.ffn_{role}_exps.weight", kinds[role], part) for role, part in parts.items()]
        else:
            own = names.get_name(name, [".weight"])
            places = [(own, dense.get(own.split(".")[-2], "F32"), weight)]
        for own, kind, place in places:
            data, values = draw(kind, place.shape, 0.06, len(tensors))
            place.copy_(values.bfloat16() if place.dim() == 3 else values)
            tensors[own] = data.numpy(), kind
    if edit:
        edit(tensors)

    usual = {f"{architecture}.{key}": value for key, value in _SETTINGS.items()} | tokenizer_settings()
    usual[f"{architecture}.attention.key_length"] = head_dim
    write_file(path, {"general.architecture": architecture} | usual | (settings or {}), tensors, **splitting)
    return stock
