"""Writes checkpoints with the formats' own libraries, which also decode them: `python owners_packers.py FOLDER`.

They patch torch and transformers as they are imported, so they get a process of their own.
"""

import importlib.util
import json
import runpy
import sys
from functools import partial
from pathlib import Path

import torch
from hf_support import edit_json
from quantised_checkpoints import random_groups, write_quantised

SIZES = {"hidden_size": 64, "moe_intermediate_size": 96, "head_dim": 16, "num_experts": 3, "num_hidden_layers": 1}


def _linear(weight, bias=False):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias)
    linear.weight.data = weight
    if bias:
        linear.bias.data.zero_()
    return linear


def _parts(layer):
    return {f".{name}": tensor.clone() for name, tensor in layer.state_dict().items()}


def auto_gptq(**settings):
    # The package as a whole needs an older transformers.
    folder = Path(importlib.util.find_spec("auto_gptq").origin).parent
    layer_class = runpy.run_path(str(folder / "nn_modules/qlinear/qlinear_cuda.py"))["QuantLinear"]

    def encode(weight):
        values, scales, zeros, groups = random_groups(*weight.shape, **settings, least_zero=1)  # it garbles 0
        layer = layer_class(settings["bits"], settings["group_size"], *weight.shape[::-1], bias=True)
        layer.pack(_linear(values, bias=True), scales, zeros, groups)
        return _parts(layer) | {".scales": layer.scales.half()}, layer(torch.eye(weight.shape[1])).T

    return {"quant_method": "gptq", "sym": False, "desc_act": False} | settings, encode


def gptq_model(checkpoint_format="gptq", down_bits=None, **settings):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"sym": False, "desc_act": False} | settings
    dynamic = {r"+:.*\.down_proj": {"bits": down_bits}} if down_bits else None
    config = QuantizeConfig(**settings, format=checkpoint_format, dynamic=dynamic, offload_to_disk=False)

    def encode(weight):
        own = settings | ({"bits": down_bits} if down_bits and weight.shape == (64, 96) else {})
        values, scales, zeros, groups = random_groups(*weight.shape, **own)
        layer = TorchLinear(**own, in_features=weight.shape[1], out_features=weight.shape[0])
        layer.pack_original(_linear(values), scales, zeros, groups)
        parts = _parts(layer)
        layer.scales = layer.scales.float()
        layer.optimized = True  # or it would compile
        layer.post_init()
        decoded = layer.dequantize_weight().T.clone()
        if checkpoint_format == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        return parts | {".qzeros": layer.qzeros.clone()}, decoded

    return json.loads(json.dumps(config.to_dict(), default=str)), encode


def auto_awq(group_size):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def encode(weight):
        values, scales, zeros, _ = random_groups(*weight.shape, 4, group_size)
        layer = WQLinear_GEMM.from_linear(_linear(values), 4, group_size, scales=scales.T, zeros=zeros.T)
        return _parts(layer), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T

    return AwqConfig(q_group_size=group_size).to_transformers_dict(), encode


MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}


def model_opt():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def encode(weight):
        packed, scale, second = NVFP4QTensor.quantize(weight.float() * (0.5 + torch.rand(())), 16)
        decoded = packed.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
        return {
            "": packed._quantized_data,
            "_scale": scale,
            "_scale_2": second,
            ".input_scale": torch.ones(()),
        }, decoded

    return convert_hf_quant_config_format(MODELOPT), encode


# The experts' code in memory, and how to write them.
CASES = {
    "AutoGPTQ": ("int4", partial(auto_gptq, bits=4, group_size=32)),
    "AutoGPTQ with act-order": ("int4", partial(auto_gptq, bits=4, group_size=16, desc_act=True)),
    "AutoGPTQ by row": ("int4", partial(auto_gptq, bits=4, group_size=-1, sym=True, desc_act=True)),
    "AutoGPTQ in 3 bits": ("int4", partial(auto_gptq, bits=3, group_size=32)),
    "AutoGPTQ in 8 bits": ("int8", partial(auto_gptq, bits=8, group_size=32, sym=True, desc_act=True)),
    "GPTQModel with act-order": ("int4", partial(gptq_model, bits=4, group_size=32, desc_act=True)),
    "GPTQModel's second format": ("int4", partial(gptq_model, "gptq_v2", bits=4, group_size=16)),
    "GPTQModel in 2 bits": ("int4", partial(gptq_model, bits=2, group_size=16)),
    "GPTQModel in 3 bits": ("int4", partial(gptq_model, bits=3, group_size=32)),
    "GPTQModel in 8 bits with zero points": ("bf16", partial(gptq_model, bits=8, group_size=32)),
    "GPTQModel with 8 bits for down": ("int4", partial(gptq_model, down_bits=8, bits=4, group_size=32, sym=True)),
    "AutoAWQ": ("int4", partial(auto_awq, 32)),
    "ModelOpt": ("nvfp4", model_opt),
    "ModelOpt with a config of its own": ("nvfp4", model_opt),
}

if __name__ == "__main__":
    for name, (_, layout) in CASES.items():
        quantised, _ = write_quantised(Path(sys.argv[1], name), layout(), **SIZES)
        if name.endswith("a config of its own"):
            edit_json(quantised / "config.json", quantization_config=None)
            (quantised / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
