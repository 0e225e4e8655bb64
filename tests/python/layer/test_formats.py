"""Quantised experts: every code point against its owner's code, the wrapper's methods, and memory."""

from dataclasses import replace

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Case, assert_all_close, assert_close, relative_errors
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kt_kernel import _core
from kt_kernel.ops._formats import FORMATS, WeightFormat
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import Placement
from kt_kernel.wrapper._methods import parse_method

# Each method, its options, and how far from the BF16 layer its results lie at these sizes.
METHODS = [
    ("AMXFP8_SFT", {}, 0.07),
    ("INT8_SFT", {}, 0.02),
    ("AMXINT8_SFT", {}, 0.02),
    ("AMXINT4_SFT", {}, 0.25),
    ("AMXINT4_1_SFT", {"zero_point": True}, 0.25),
    ("AMXINT4_KGroup_SFT", {"group_size": 16, "zero_point": False}, 0.2),
    ("AMXINT4_1KGroup_SFT", {"group_size": 24}, 0.2),
]


@pytest.fixture(params=_core.available_isas())
def every_tier(request):
    _core.force_isa(request.param)
    yield
    _core.force_isa("")


def one_matrix(weight_format, outputs, inputs):
    return PackedExperts(1, inputs, outputs, placement=Placement(threads=1), weight_format=weight_format)


def decoded(weight_format, codes, *scales):
    packed = one_matrix(weight_format, len(codes), codes.shape[1] * codes.itemsize * 8 // weight_format.bits)
    packed.store_codes(0, "up", codes, *scales)
    return packed.unpack(0, "up")


def every_bf16_scale():
    """Each mantissa, of either sign, over a wide range of exponents."""
    return (torch.arange(128, 256) * (-2.0) ** torch.arange(-64, 64)).bfloat16().view(128, 1)


def adopt_decoded_weights(case, packed):
    for name in case.weights:
        case.weights[name] = torch.stack([packed.unpack(expert, name) for expert in range(case.experts)])


@pytest.mark.parametrize("rows", [1, 64])
def test_every_fp8_code_decodes_as_torch_does(every_tier, rows):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    # The last two lie at the ends of a binade, where rounding by multiplication could slip.
    scales = torch.tensor([1.0, 0.0, -0.37, 3.1e-4, 7e-21, 9e20, 2 - 2**-23, 1 + 2**-23]).view(-1, 1)
    codes = codes.view(torch.float8_e4m3fn).expand(len(scales) * rows, -1)
    wanted = (codes.float() * scales.repeat_interleave(rows, 0)).bfloat16()
    assert torch.equal(decoded(WeightFormat("fp8", "float32", rows), codes, scales), wanted)


def test_every_int8_code_decodes_as_compressed_tensors_does(every_tier):
    codes, scales = torch.arange(-128, 128, dtype=torch.int8).expand(128, -1), every_bf16_scale()
    assert torch.equal(
        decoded(FORMATS["int8"], codes, scales), dequantize(codes, scales, args=QuantizationArgs(strategy="channel"))
    )


@pytest.mark.parametrize("zero_points", [False, True])
def test_every_int4_code_decodes_as_compressed_tensors_does(every_tier, zero_points):
    values = (torch.arange(16 * 32) // 2 * 7 + torch.arange(16 * 32) % 2 * 3) % 16 - 8
    values, scales = values.to(torch.int8).expand(128, -1), every_bf16_scale().expand(-1, 16)
    zeros = torch.arange(-8, 8, dtype=torch.int8).expand(128, -1) if zero_points else None
    weight_format = replace(FORMATS["int4"], zero_points=zero_points)
    ours = decoded(weight_format, pack_to_int32(values, 4), scales, (zeros + 8).byte() if zero_points else None)
    assert torch.equal(ours, dequantize(values, scales, zeros, QuantizationArgs(num_bits=4, group_size=32)))


def test_every_mxfp4_code_decodes_as_transformers_does(every_tier):
    scales = torch.arange(27, 227, dtype=torch.uint8).view(-1, 1).expand(-1, 16)
    codes = torch.arange(256, dtype=torch.uint8).repeat(len(scales), 1)
    wanted = convert_moe_packed_tensors(codes.view(1, -1, 16, 16), scales[None])[0].T
    assert torch.equal(decoded(FORMATS["mxfp4"], codes, scales), wanted)


def test_quantising_to_fp8_rounds_every_bf16_value_as_torch_does(every_tier):
    values = torch.arange(0x3900, 0x43E1, dtype=torch.int16).view(torch.bfloat16)  # from 2^-13 to 448
    values = torch.stack([values, -values])
    packed = one_matrix(WeightFormat("fp8", "float32"), *values.shape)
    packed.store(0, "up", values)
    assert torch.equal(packed.unpack(0, "up"), values.to(torch.float8_e4m3fn).bfloat16())


@pytest.mark.parametrize(("method", "options", "distance"), METHODS)
def test_a_method_is_exact_for_its_decoded_weights_and_near_bf16(method, options, distance):
    case = Case()
    plain = case.oracle()
    wrapper = case.wrapper(buffers=True, method=method, threadpool_count=2, **options)
    got = case.step(wrapper)
    assert distance / 4 < max(relative_errors((got, plain)).values()) < distance
    skipped = case.step(case.wrapper(buffers=True, method=f"{method}_SkipLoRA", **options))
    adopt_decoded_weights(case, wrapper._layer.pools.packed)
    assert_close(got, case.oracle())
    assert_close(skipped, case.oracle("skip"))


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(FORMATS)), st.integers(40, 200), st.integers(40, 200), st.integers(1, 3), st.booleans())
def test_any_sizes_pools_and_rows_meet_the_contract(name, hidden, intermediate, pools, few_rows):
    pairs = []
    for seed in range(3):
        case = Case(8, 2, hidden, intermediate, tokens=6 if few_rows else 30, seed=seed, has_bias=True)
        packed = case.pack(FORMATS[name], pools=pools)
        adopt_decoded_weights(case, packed)
        pairs.append((case.run(packed), case.oracle()))
    assert_all_close(pairs)


@pytest.mark.parametrize("name", sorted(FORMATS))
def test_an_expert_with_many_rows_adds_up_all_the_pools_slices(name):
    case = Case(2, 1, 128, 256, tokens=200, has_bias=True)
    packed = case.pack(FORMATS[name], pools=4)
    adopt_decoded_weights(case, packed)
    assert_close(case.run(packed), case.oracle())


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("AMXINT4_SFT", {"group_size": 32}, "applies to the KGroup methods"),
        ("AMXINT4_KGroup_SFT", {"group_size": 12}, "multiple of 8"),
        ("AMXINT4_KGroup_SFT", {"group_size": -32}, "multiple of 8"),
        ("AMXINT4_KGroup_SFT", {"zero_point": True}, "contradicts"),
        ("AMXINT4_1_SFT", {"zero_point": False}, "contradicts"),
    ],
)
def test_an_option_that_a_method_cannot_honour_is_refused(method, options, message):
    with pytest.raises(ValueError, match=message):
        Case().unloaded_wrapper(method=method, **options)


@pytest.mark.parametrize("pools", [1, 4])
@pytest.mark.parametrize(("hidden", "intermediate"), [(2048, 768), (2048, 1408), (7168, 2048), (4096, 14336)])
def test_memory_is_within_a_twentieth_of_the_codes_and_scales(hidden, intermediate, pools):
    for weight_format in [*FORMATS.values(), *(parse_method(name, None, None)[0] for name, *_ in METHODS)]:
        packed = PackedExperts(2, hidden, intermediate, placement=Placement(1, pools), weight_format=weight_format)
        assert 1 <= packed.nbytes / (2 * weight_format.expert_bytes(hidden, intermediate)) < 1.05
    assert FORMATS["int4"].expert_bytes(hidden, intermediate) == 3 * hidden * intermediate * (1 / 2 + 2 / 32)


def test_a_refused_matrix_is_never_used():
    case = Case()
    packed = case.pack()
    with pytest.raises(ValueError, match="the up weight of expert 1 has a value that is not finite"):
        packed.store(1, "up", torch.full_like(case.weights["up"][1], torch.inf))
    with pytest.raises(RuntimeError, match="the up weight of expert 1 was never loaded"):
        case.run(packed)
