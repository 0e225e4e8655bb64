"""GPTQ, AWQ and NVFP4. The slow tests read what the formats' own libraries wrote; the others, what this file packs."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hf_support import assert_same_logits, edit_json, edit_tensors, logits
from hypothesis import given, settings
from hypothesis import strategies as st
from owners_packers import CASES, SIZES
from quantised_checkpoints import compressed, random_groups, write_quantised
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import kt_kernel
from kt_kernel.checkpoint._quantised import decoded
from kt_kernel.checkpoint._schemes import scheme_of
from kt_kernel.checkpoint._shards import tensors_of
from kt_kernel.models._experts import offloaded_modules

EXPERT, ATTENTION = "model.layers.0.mlp.experts.1.up_proj", "model.layers.0.self_attn.q_proj"
load = partial(kt_kernel.from_pretrained, threads=1, pools=2)


def assert_loads_as_decoded(quantised, plain, code):
    """NVFP4's two scales may be multiplied in another order, which moves a rare weight to the next BF16."""
    model, report = load(quantised, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert {experts.packed.weight_format.of("up").name for experts in offloaded_modules(model).values()} == {code}
    ours = model.state_dict()
    for name, expected in AutoModelForCausalLM.from_pretrained(plain).state_dict().items():
        torch.testing.assert_close(ours[name].float() + 0, expected.float(), rtol=2**-7 * (code == "nvfp4"), atol=0)
        assert (ours[name] != expected).float().mean() < 0.002
    stock = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32, experts_implementation="eager")
    assert_same_logits(logits(load(quantised, dtype=torch.float32)), logits(stock))


@pytest.fixture(scope="module")
def owners_files(tmp_path_factory):
    script = Path(__file__).parents[3] / "scripts/setup-quantisers"
    packages = subprocess.check_output([script], env=os.environ | {"PYTHON": sys.executable}, text=True).strip()
    command = [sys.executable, Path(__file__).with_name("owners_packers.py"), folder := tmp_path_factory.mktemp("own")]
    path = os.pathsep.join([str(Path(__file__).parents[1]), packages])
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:these quantised experts are held as BF16")
@pytest.mark.parametrize("case", CASES)
def test_every_weight_is_what_the_library_that_packed_it_decodes(owners_files, case):
    assert_loads_as_decoded(owners_files / case / "quantised", owners_files / case / "decoded", CASES[case][0])


def words(fields, bits):
    """Each row as one little-endian number, cut into int32."""
    numbers = [sum(int(field) << bits * i for i, field in enumerate(row)) for row in fields.tolist()]
    data = b"".join(number.to_bytes(-(-fields.shape[1] * bits // 32) * 4, "little") for number in numbers)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(fields), -1)


def gptq(bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq"):
    config = dict(locals(), quant_method="gptq")

    def encode(weight):
        less = int(checkpoint_format == "gptq")
        values, scales, zeros, groups = random_groups(*weight.shape, bits, group_size, sym, desc_act, less)
        codes = (values / scales[:, groups] + zeros[:, groups]).round()
        parts = {".qweight": words(codes, bits).T, ".qzeros": words(zeros.T - less, bits), ".scales": scales.T.half()}
        return parts | {".g_idx": groups, ".bias": torch.zeros(len(weight))}, values

    return config, encode


def awq():
    def encode(weight):
        values, scales, zeros, groups = random_groups(*weight.shape, 4, 32)
        order = [8 * word + nibble for word in range(len(weight) // 8) for nibble in (0, 2, 4, 6, 1, 3, 5, 7)]
        codes = (values / scales[:, groups] + zeros[:, groups]).round()
        parts = {".qweight": words(codes[order].T, 4), ".qzeros": words(zeros[order].T, 4)}
        return parts | {".scales": scales.T.half()}, values

    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, encode


def nvfp4():
    return compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)


def modelopt():
    def encode(weight):
        parts, values = nvfp4()[1](weight)
        return {"": parts["_packed"], "_scale": parts["_scale"], "_scale_2": 1 / parts["_global_scale"][0]}, values

    layers = {f"model.layers.0.{module}": {"quant_algo": "NVFP4"} for module in ("mlp.experts", "self_attn")}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, encode


def reordered_compressed():
    """As compressed-tensors wrote `actorder: group` until it dropped that."""
    config, encode_in_order = compressed("pack-quantized", num_bits=4, group_size=16)
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def encode(weight):
        parts, _ = encode_in_order(weight)
        groups = torch.randperm(weight.shape[1], dtype=torch.int32) // 16
        codes = torch.randint(16, weight.shape)
        return parts | {"_packed": words(codes, 4), "_g_idx": groups}, (codes - 8) * parts["_scale"].float()[:, groups]

    return config, encode


@pytest.mark.parametrize(
    ("layout", "code"),
    [(gptq, "int4"), (partial(gptq, desc_act=True), "int4"), (partial(gptq, 8, sym=True), "int8"), (awq, "int4"),
     (nvfp4, "nvfp4"), (modelopt, "nvfp4"), (reordered_compressed, "int4")],
)  # fmt: skip
def test_the_experts_keep_their_codes(layout, code, tmp_path):
    assert_loads_as_decoded(*write_quantised(tmp_path, layout(), **SIZES), code)


def test_8_bits_with_zero_points_are_held_as_bf16_and_a_warning_says_so(tmp_path):
    with pytest.warns(UserWarning, match="held as BF16"):
        assert_loads_as_decoded(*write_quantised(tmp_path, gptq(8), **SIZES), "bf16")


@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 40), st.sampled_from([32, 64, 160])),
    st.sampled_from([2, 3, 4, 8]),
    st.sampled_from([-1, 8, 64, 256]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["gptq", "gptq_v2"]),
)
def test_a_gptq_matrix_of_any_shape_and_settings_decodes_exactly(tmp_path_factory, shape, bits, size, sym, act, form):
    config, encode = gptq(bits, size, sym, act, form)
    torch.manual_seed(0)
    parts, values = encode(torch.empty(shape))
    file = tmp_path_factory.mktemp("gptq") / "model.safetensors"
    save_file({f"layer{suffix}": part.contiguous() for suffix, part in parts.items()}, file)
    stored = tensors_of(file)
    tensors = decoded(stored, scheme_of(config, stored, lambda _: None), torch.float32, "layer.weight".__eq__)
    assert list(tensors) == ["layer.weight"]
    assert torch.equal(tensors["layer.weight"].read(), values)


def test_the_declared_group_is_taken_where_the_shapes_would_fit_another(tmp_path):
    """Without `weight_shape`, INT4 in groups of 32 and INT8 in groups of 16 have the same tensors."""
    (config, _), (wide, encode) = (compressed("pack-quantized", num_bits=b, group_size=128 // b) for b in (4, 8))
    config["config_groups"]["group_1"] = wide["config_groups"]["group_0"] | {"targets": [r"re:.*(experts|attn)\."]}

    def without_shape(weight):
        parts, values = encode(weight)
        return {suffix: part for suffix, part in parts.items() if suffix != "_shape"}, values

    assert_loads_as_decoded(*write_quantised(tmp_path, (config, without_shape), **SIZES), "int8")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    layouts = {"gptq": gptq(), "act-order": gptq(desc_act=True), "awq": awq(), "nvfp4": modelopt()}
    return {name: write_quantised(tmp_path_factory.mktemp(name), one, **SIZES)[0] for name, one in layouts.items()}


FAULTS = {
    "gptq: no zero points": lambda tensors, name: tensors.pop(f"{name}.qzeros"),
    "gptq: scales for other groups": lambda tensors, name: tensors.update({f"{name}.scales": torch.ones(3, 3)}),
    "gptq: an undeclared order": lambda tensors, name: tensors[f"{name}.g_idx"][0].fill_(1),
    "gptq: a NaN scale": lambda tensors, name: tensors[f"{name}.scales"][0, 0].fill_(torch.nan),
    "act-order: no order": lambda tensors, name: tensors.pop(f"{name}.g_idx"),
    "act-order: a group that is not there": lambda tensors, name: tensors[f"{name}.g_idx"][5].fill_(99),
    "awq: no scales": lambda tensors, name: tensors.pop(f"{name}.scales"),
    "awq: 16-bit words": lambda t, name: t.update({f"{name}.qweight": t[f"{name}.qweight"].view(torch.int16)}),
    "nvfp4: no second scale": lambda tensors, name: tensors.pop(f"{name}.weight_scale_2"),
    "nvfp4: an infinite second scale": lambda tensors, name: tensors[f"{name}.weight_scale_2"].fill_(torch.inf),
}


@pytest.mark.parametrize("name", [EXPERT, ATTENTION])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_tensor_is_named(checkpoints, fault, name, tmp_path):
    broken = shutil.copytree(checkpoints[fault.partition(":")[0]], tmp_path / "broken")
    edit_tensors(broken / "model.safetensors", lambda tensors: FAULTS[fault](tensors, name))
    with pytest.raises(ValueError, match=name):
        load(broken)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (gptq(checkpoint_format="marlin")[0], "the format 'marlin'"),
        (gptq(bits=5)[0], "5-bit GPTQ"),
        (gptq(group_size=12)[0], "groups of 12"),
        (gptq()[0] | {"dynamic": {"+:(": {}}}, "malformed"),
        (awq()[0] | {"version": "gemv"}, "the layout 'gemv'"),
        (awq()[0], "belongs to a quantisation scheme that cannot be read"),
        ({"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
    ],
)
def test_a_variant_that_cannot_be_read_is_refused_by_name(checkpoints, config, cause, tmp_path):
    broken = shutil.copytree(checkpoints["gptq"], tmp_path / "broken")
    edit_json(broken / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=cause):
        load(broken)
