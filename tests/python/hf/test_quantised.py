"""Published quantised checkpoints, quantising while loading, and merging."""

import json
import shutil
from functools import partial

import pytest
import torch
from hf_support import (
    assert_other_logits,
    assert_same_logits,
    edit_json,
    edit_tensors,
    logits,
    lora_config,
    randomise_adapters,
    relative_error,
    unpacked,
)
from quantised_checkpoints import compressed, deepseek_v4_fp4, fp8_blocks, gpt_oss_mxfp4, write_quantised
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM

import kt_kernel
from kt_kernel.models._experts import offloaded_modules

EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"
ATTENTION = "model.layers.0.self_attn.q_proj.weight"
GPT_OSS = {"family": "gpt_oss", "hidden_size": 96, "intermediate_size": 160, "num_local_experts": 3}
int4 = partial(compressed, "pack-quantized", num_bits=4)
fp8 = partial(compressed, "float-quantized", num_bits=8, type="float")
load = partial(kt_kernel.from_pretrained, threads=1, pools=2)

LAYOUTS = {
    "fp8 in blocks of 128": (fp8_blocks(), {}),
    "fp8 in small blocks, Mixtral's names": (fp8_blocks((16, 8)), {"family": "mixtral", "hidden_size": 56}),
    "fp8 with shared experts": (fp8_blocks((32, 32)), {"family": "deepseek_v3", "hidden_size": 56}),
    "fp8 stacked, transposed and cut within a block": (
        fp8_blocks((16, 16)),
        {"family": "llama4_text", "hidden_size": 56},
    ),
    "fp8 stacked and interleaved": (fp8_blocks((32, 32)), GPT_OSS),
    "fp8 by channel": (fp8(strategy="channel"), {}),
    "fp8 by tensor": (fp8(torch.float32, strategy="tensor"), {}),
    "fp8 in compressed-tensors' blocks": (fp8(torch.float32, strategy="block", block_structure=[128, 128]), {}),
    "int8 by channel": (compressed("int-quantized", num_bits=8, strategy="channel"), {}),
    "int8 packed": (compressed("pack-quantized", num_bits=8, group_size=16), {}),
    "int4 in groups": (int4(group_size=16), {}),
    "int4 with zero points and FP16 scales": (int4(torch.float16, group_size=16, symmetric=False), {}),
    "int4 by channel, with a partly used word": (int4(strategy="channel", symmetric=False), {"hidden_size": 52}),
    "mxfp4 of compressed-tensors": (
        compressed("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32),
        {"hidden_size": 64, "moe_intermediate_size": 96, "head_dim": 16},
    ),
    "mxfp4 beside fp8": (deepseek_v4_fp4(), {}),
    "mxfp4 of gpt-oss": (gpt_oss_mxfp4(), GPT_OSS),
}


def formats(model):
    return {module.packed.weight_format.name for module in offloaded_modules(model).values()}


def weights_of(model):
    tensors = model.state_dict()
    for name, module in offloaded_modules(model).items():
        tensors |= {f"{name}.{key}": tensor for key, tensor in unpacked(module).items()}
    return tensors


def assert_same_weights(model, folder):
    stock, ours = type(model).from_pretrained(folder).state_dict(), weights_of(model)
    assert stock.keys() == ours.keys()
    assert not [name for name in stock if not torch.equal(stock[name], ours[name])]


@pytest.fixture(scope="module")
def fp8_folders(tmp_path_factory):
    return write_quantised(tmp_path_factory.mktemp("fp8"), fp8_blocks())


@pytest.fixture
def broken(fp8_folders, tmp_path):
    return shutil.copytree(fp8_folders[0], tmp_path / "broken")


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_weight_equals_what_the_formats_owner_decodes(name, tmp_path):
    layout, options = LAYOUTS[name]
    quantised, decoded = write_quantised(tmp_path, layout, **options)
    model, report = load(quantised, output_loading_info=True)
    assert formats(model) == {name.split()[0]}
    assert not report["unexpected_keys"]
    assert_same_weights(model, decoded)
    assert_same_weights(load(quantised, weights="bf16"), decoded)


def test_a_quantised_checkpoint_gives_the_logits_of_its_decoded_weights(fp8_folders):
    stock = AutoModelForCausalLM.from_pretrained(fp8_folders[1], dtype=torch.float32, experts_implementation="eager")
    assert_same_logits(logits(load(fp8_folders[0], dtype=torch.float32)), logits(stock))


def test_scales_may_have_deepseek_v4s_name_and_activation_scales_are_unused(fp8_folders, broken):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            tensors[name.replace("weight_scale_inv", "scale")] = tensors.pop(name)
            tensors[name.replace("weight_scale_inv", "input_scale")] = torch.ones(1)

    edit_tensors(broken / "model.safetensors", rename)
    model, report = load(broken, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert_same_weights(model, fp8_folders[1])


@pytest.mark.parametrize(("weights", "bound"), [("fp8", 0.03), ("int8", 0.008), ("int4", 0.095), ("mxfp4", 0.125)])
def test_a_bf16_checkpoint_or_model_is_quantised_as_asked(fp8_folders, weights, bound):
    stock = AutoModelForCausalLM.from_pretrained(fp8_folders[1])
    name = "model.layers.0.mlp.experts.down_proj"
    original, model = stock.state_dict()[name], load(fp8_folders[1], weights=weights)
    assert formats(model) == {weights}
    assert bound / 4 < relative_error(weights_of(model)[name], original) < bound
    assert torch.equal(weights_of(kt_kernel.offload_experts(stock, weights, 1))[name], weights_of(model)[name])


def test_asking_for_the_published_code_keeps_its_groups_and_another_code_warns(tmp_path):
    quantised, decoded = write_quantised(tmp_path, int4(group_size=16))
    assert_same_weights(load(quantised, weights="int4"), decoded)
    with pytest.warns(UserWarning, match="requantising experts from int4"):
        assert formats(load(quantised, weights="int8")) == {"int8"}


def test_the_wrapper_reads_a_quantised_layer_as_published(fp8_folders):
    def output(folder, method):
        wrapper = kt_kernel.KTMoEWrapper(0, 3, 1, 96, 160, None, 1, 1, str(folder), method=method)
        wrapper.load_weights(None)
        x = torch.randn(12, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
        return wrapper.forward(x, torch.arange(12).view(12, 1) % 3, torch.ones(12, 1), save_for_backward=False)

    assert relative_error(output(fp8_folders[0], "AMXFP8_SFT"), output(fp8_folders[1], "AMXBF16_SFT")) < 1e-3


def test_a_merge_gives_bf16_experts_and_a_plain_checkpoint(tmp_path):
    base = load(write_quantised(tmp_path, gpt_oss_mxfp4(), **GPT_OSS)[0], dtype=torch.float32)
    before = logits(base)
    model = randomise_adapters(kt_kernel.get_peft_model(base, lora_config()), only="experts")
    adapted = logits(model)
    assert_other_logits(adapted, before)
    merged = model.merge_and_unload()
    assert formats(merged) == {"bf16"}
    merged.save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", experts_implementation="eager")
    assert_same_logits(logits(stock), adapted)


def spoil_code(tensors, name):
    tensors[name].view(torch.uint8)[-1, -1] = 0xFF


FAULTS = {
    "no scales": lambda tensors, name: tensors.pop(f"{name}_scale_inv"),
    "scales without codes": lambda tensors, name: tensors.update({name: tensors[name].bfloat16()}),
    "a NaN code": spoil_code,
    "an infinite scale": lambda tensors, name: tensors[f"{name}_scale_inv"][-1].fill_(torch.inf),
    "scales of another shape": lambda tensors, name: tensors.update({f"{name}_scale_inv": torch.ones(5, 3)}),
    "another code": lambda tensors, name: tensors.update({name: tensors[name].view(torch.float8_e5m2)}),
    "reordered groups": lambda tensors, name: tensors.update({f"{name}_g_idx": torch.arange(96)}),
    "zero points": lambda tensors, name: tensors.update({f"{name}_zero_point": torch.ones(2, 1)}),
}


@pytest.mark.parametrize("name", [EXPERT, ATTENTION])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_quantised_tensor_is_named(broken, fault, name):
    edit_tensors(broken / "model.safetensors", lambda tensors: FAULTS[fault](tensors, name))
    with pytest.raises(ValueError, match=name):
        load(broken)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "no quantization_config"),
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ({"quant_method": "fp8", "weight_block_size": [4, 4]}, "groups of 4 x 4"),
        ({"quant_method": "compressed-tensors"}, "malformed"),
        (compressed("pack-quantized", num_bits=3, group_size=32)[0], "3-bit int"),
        (int4(group_size=32)[0] | {"format": "marlin-24"}, "marlin-24"),
        (int4(group_size=32)[0] | {"transform_config": {"config_groups": {"u": {}}}}, "rotated"),
        (int4(group_size=32)[0], "does not explain"),
    ],
)
def test_an_unknown_scheme_is_refused_with_a_tensors_name(broken, config, cause):
    edit_json(broken / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=rf"experts\.0\.\w+\.weight in .*{cause}"):
        load(broken)


def test_a_layer_of_mixed_formats_needs_a_choice(broken):
    def decode_one(tensors):
        tensors[EXPERT] = tensors[EXPERT].bfloat16() * tensors.pop(f"{EXPERT}_scale_inv").mean().bfloat16()

    edit_tensors(broken / "model.safetensors", decode_one)
    with pytest.raises(ValueError, match=f"{EXPERT} is bf16"):
        load(broken)
    assert formats(load(broken, weights="fp8")) == {"fp8"}


@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_a_weight_that_is_not_finite_is_named(fp8_folders, tmp_path, weights):
    folder = shutil.copytree(fp8_folders[1], tmp_path / "broken")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors[EXPERT][3, 5].fill_(torch.nan))
    with pytest.raises(ValueError, match=f"{EXPERT}.*not finite"):
        load(folder, weights=weights)
    model = tiny_model()
    model.model.layers[1].mlp.experts.down_proj.data[4, 0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts: the down weight of expert 4.*not finite"):
        kt_kernel.offload_experts(model, weights, threads=1)
