"""Tiny checkpoints in the published quantised layouts, each with the values that its owner's code decodes."""

import re

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from hf_support import edit_json, edit_tensors
from tiny_models import tiny_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SIZES = {"hidden_size": 96, "moe_intermediate_size": 160, "num_experts": 3, "num_hidden_layers": 1}
# Experts, attention and shared experts: what publishers quantise.
_QUANTISED = re.compile(r".*(_proj|\.w[123])\.weight|.*experts\.(gate_up|down)_proj")


def _spread(scales, block, shape):
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def _uneven(*shape):
    """Neighbouring scales differ, so that taking the wrong one shows."""
    return 0.5 + torch.rand(shape)


def fp8_blocks(block=(128, 128), scale_name="_scale_inv"):
    def encode(weight):
        grid = -(-weight.shape[-2] // block[0]), -(-weight.shape[-1] // block[1])
        scales = _uneven(*weight.shape[:-2], *grid) / 200
        codes = (weight / _spread(scales, block, weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"": codes, scale_name: scales}, codes.float() * _spread(scales, block, weight.shape)

    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(block)}, encode


def compressed(storage, scale_dtype=torch.bfloat16, **settings):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    compressor, arguments = BaseCompressor.get_value_from_registry(storage), scheme.weights

    def encode(weight):
        outputs, inputs = weight.shape
        rows, columns = arguments.block_structure or (1, arguments.group_size or inputs)
        shape = (1,) if arguments.strategy == "tensor" else (-(-outputs // rows), -(-inputs // columns))
        scales = _uneven(*shape) / 2 ** (arguments.num_bits + 0.5)
        state = {"weight": weight.to(scale_dtype), "weight_scale": scales.to(scale_dtype)}
        if storage == "mxfp4-pack-quantized":
            state["weight_scale"] = scales.log2().round().exp2().to(scale_dtype)
        if storage == "nvfp4-pack-quantized":
            state["weight_global_scale"] = 2000 * _uneven(1)
            state["weight_scale"] = (3 * scales * state["weight_global_scale"]).to(torch.float8_e4m3fn).float()
        if not arguments.symmetric:
            state["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
        state = compressor.compress(state, scheme)
        parts = {name.removeprefix("weight"): tensor for name, tensor in state.items()}
        if scale_dtype == torch.float16:  # or the product would be rounded twice
            state = state | {"weight_scale": state["weight_scale"].float()}
        return parts, compressor.decompress(state, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups}, encode


def deepseek_v4_fp4():
    """FP4 experts in int8 tensors, beside FP8 blocks."""
    config, encode_fp8 = fp8_blocks((32, 32))

    def encode(weight):
        if SIZES["moe_intermediate_size"] not in weight.shape:
            return encode_fp8(weight)
        codes = torch.randint(-128, 128, (weight.shape[0], weight.shape[1] // 2), dtype=torch.int8)
        scales = torch.randint(120, 124, (weight.shape[0], weight.shape[1] // 32), dtype=torch.uint8)
        scales = scales.view(torch.float8_e8m0fnu)
        return {"": codes, "_scale_inv": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales)

    return config, encode


def gpt_oss_mxfp4():
    def encode(weight):
        if weight.dim() == 2:
            return {"": weight}, weight
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, encode


def random_groups(outputs, inputs, bits, group_size, sym=False, desc_act=False, least_zero=0):
    """Weights that lie on a grid, so that any packer finds the same codes; their scales, zero points and groups."""
    group_size = inputs if group_size == -1 else group_size
    groups = torch.arange(inputs, dtype=torch.int32) // group_size
    groups = groups[torch.randperm(inputs)] if desc_act else groups
    scales = (_uneven(outputs, -(-inputs // group_size)) / 2 ** (bits + 1)).half().float()
    zeros = (
        torch.full_like(scales, 2 ** (bits - 1)) if sym else torch.randint(least_zero, 2**bits, scales.shape).float()
    )
    codes = torch.randint(2**bits, (outputs, inputs))
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros, groups


def write_quantised(folder, layout, family="qwen3_moe", **sizes):
    """Writes `folder/quantised`, and `folder/decoded` with the same values as plain BF16. Returns both."""
    config, encode = layout
    model = tiny_model(family, dtype=torch.bfloat16, **sizes or SIZES)
    folders = folder / "quantised", folder / "decoded"
    for target in folders:
        model.save_pretrained(target)
    values = {}

    def quantise(tensors):
        torch.manual_seed(0)
        for name in sorted(filter(_QUANTISED.fullmatch, tensors)):
            parts, decoded = encode(tensors.pop(name))
            values[name] = decoded.bfloat16().contiguous()
            for suffix, part in parts.items():  # GPTQ's and AWQ's, such as ".qweight", take the place of ".weight"
                tensors[(name.removesuffix(".weight") if suffix[:1] == "." else name) + suffix] = part.contiguous()

    edit_tensors(folders[0] / "model.safetensors", quantise)
    edit_tensors(folders[1] / "model.safetensors", lambda tensors: tensors.update(values))
    edit_json(folders[0] / "config.json", quantization_config=config)
    return folders
