"""GGUF's types against the `gguf` package, and NVFP4 and reordered groups against their formulas, on every tier."""

import gguf
import pytest
import torch
from gguf_blocks import decoded_types, dequantise, random_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import PROJECTIONS, Case, assert_all_close, assert_close, assert_same_bits

from kt_kernel.checkpoint.gguf._types import packed_format, store_rows
from kt_kernel.ops._formats import WeightFormat, layer_format
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import Placement

TYPES = decoded_types()
# These are held in wider codes than the file has, or with more scales.
WIDENED = [kind for kind in TYPES if kind.startswith(("IQ1", "IQ2", "IQ3", "TQ"))]
NVFP4 = WeightFormat("nvfp4", "e4m3", 1, 16)
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def empty(case, weight_format, threads=1, pools=1, products="auto"):
    sizes = case.experts, case.hidden, case.intermediate
    return PackedExperts(*sizes, placement=Placement(threads, pools), weight_format=weight_format, products=products)


def pack_gguf(case, kinds, **options):
    """The case takes the weights that the `gguf` package decodes."""
    packed = empty(case, layer_format(*(packed_format(kind) for kind in kinds)), **options)
    for number, (projection, kind) in enumerate(zip(PROJECTIONS, kinds, strict=True)):
        outputs, inputs = packed.shape_of(projection)
        rows = random_rows(kind, case.experts * outputs, inputs, inputs**-0.5, 3 * case.seed + number)
        case.weights[projection] = dequantise(rows, kind).bfloat16().view(case.experts, outputs, inputs)
        for expert, own in enumerate(rows.chunk(case.experts)):
            store_rows(packed, expert, projection, kind, own)
    return packed


def nibbles_to_bytes(codes):
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte()


def uneven_case(**sizes):
    """Its experts get 1, 2, 5 and 29 rows, each of which takes another method."""
    case = Case(experts=4, top_k=1, tokens=37, **sizes)
    case.ids = torch.arange(4).repeat_interleave(torch.tensor([1, 2, 5, 29]))[:, None]
    return case


def assert_has_the_weights(case, packed):
    for projection, stack in case.weights.items():
        assert all(torch.equal(packed.unpack(expert, projection), stack[expert]) for expert in range(case.experts))
    got = case.run(packed)
    del got["grad_routing"]  # a few sums that cancel
    assert_close(got, case.oracle(), 0.007)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("size", [1e-4, 30.0])
def test_each_type_decodes_to_what_the_gguf_package_gives(tier, kind, size):
    """The smaller size has scales that are subnormal in FP16. Five pools cut the blocks of 256."""
    rows = random_rows(kind, 70, 768, size)
    packed = PackedExperts(1, 70, 768, placement=Placement(1, 5), weight_format=packed_format(kind))
    store_rows(packed, 0, "down", kind, rows)
    assert torch.equal(packed.unpack(0, "down"), dequantise(rows, kind).bfloat16())


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_is_multiplied_by_in_both_directions(tier, kind):
    narrow = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 32
    case = uneven_case(hidden=96 if narrow else 256, intermediate=352 if narrow else 512)
    assert_has_the_weights(case, pack_gguf(case, 3 * [kind], pools=3))


@pytest.mark.filterwarnings("ignore:8-bit products lose")
@pytest.mark.parametrize("kind", TYPES)
def test_each_type_takes_8_bit_products_with_the_same_bits_for_any_thread_count(kind):
    """The C++ tests compare the tiers. Three pools cut the blocks of 256."""
    case = uneven_case(hidden=256, intermediate=512)
    got, again = (case.run(pack_gguf(case, 3 * [kind], threads=n, pools=3, products="int8")) for n in (1, 4))
    assert_same_bits(got, again)
    wanted = case.oracle()
    for name in ("output", "grad_input"):
        assert 0.01 < (got[name] - wanted[name]).norm() / wanted[name].norm() < 0.04


@settings(max_examples=6)
@given(st.lists(st.sampled_from(TYPES), min_size=3, max_size=3), st.integers(1, 3), st.integers(0, 99))
def test_types_mix_within_a_layer_and_threads_change_no_bit(kinds, pools, seed):
    case = Case(3, 2, 256, 256, tokens=40, seed=seed)
    got = case.run(pack_gguf(case, kinds, pools=pools))
    assert_all_close([(got, case.oracle())])
    assert_same_bits(got, case.run(pack_gguf(case, kinds, pools=pools, threads=4)))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("hidden", "intermediate", "pools"), [(2048, 768, 1), (2048, 512, 8), (7168, 2048, 3)])
def test_experts_take_little_more_memory_than_in_the_file(kind, hidden, intermediate, pools):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    packed = PackedExperts(8, hidden, intermediate, placement=Placement(1, pools), weight_format=packed_format(kind))
    in_file = 8 * 3 * hidden * intermediate * size / weights
    estimate = 8 * packed_format(kind).expert_bytes(hidden, intermediate)
    assert 1 <= estimate / in_file <= (1.6 if kind in WIDENED else 1.04)
    assert estimate <= packed.nbytes <= in_file * (1.7 if kind in WIDENED else 1.1)


def test_nvfp4_is_its_code_times_its_scale_times_its_factor(tier):
    case, generator = uneven_case(hidden=80, intermediate=208), torch.Generator().manual_seed(0)
    packed = empty(case, NVFP4, pools=2)
    for projection, stack in case.weights.items():
        for expert, weight in enumerate(stack):
            codes = torch.randint(16, weight.shape, generator=generator)
            scales = torch.randint(127, (len(weight), weight.shape[1] // 16), generator=generator).byte()
            scales = scales.view(torch.float8_e4m3fn)
            factors = 2e-4 * (1 + torch.rand(len(weight) if expert else 1, generator=generator))
            packed.store_codes(expert, projection, nibbles_to_bytes(codes), scales, factors=factors)
            weight[:] = FP4_VALUES[codes] * (scales.float() * factors[:, None]).repeat_interleave(16, 1)
    assert_has_the_weights(case, packed)


@pytest.mark.parametrize(("name", "zero_points"), [("int4", True), ("int4", False), ("int8", False)])
def test_reordered_columns_take_the_scales_of_their_own_groups(tier, name, zero_points):
    case, generator = uneven_case(hidden=96, intermediate=224), torch.Generator().manual_seed(0)
    packed = empty(case, WeightFormat(name, "float16", 1, 32, zero_points, reordered=True), pools=2)
    for projection, stack in case.weights.items():
        for expert, weight in enumerate(stack):
            groups, shape = (
                torch.randperm(weight.shape[1], generator=generator) // 32,
                (len(weight), weight.shape[1] // 32),
            )
            codes = torch.randint(*((16,) if name == "int4" else (-128, 128)), weight.shape, generator=generator)
            scales = (torch.rand(shape, generator=generator) / (30 if name == "int4" else 500)).half()
            zeros = torch.randint(16, shape, generator=generator).byte() if zero_points else None
            stored = nibbles_to_bytes(codes) if name == "int4" else codes.to(torch.int8)
            packed.store_codes(expert, projection, stored, scales, zeros, column_groups=groups)
            weight[:] = (codes - (zeros[:, groups] if zero_points else 8 * (name == "int4"))) * scales.float()[
                :, groups
            ]
    assert_has_the_weights(case, packed)


def test_what_would_give_wrong_weights_is_refused():
    case = Case(1, 1, 256, 256)
    rows = random_rows("Q4_K", 256, 256, 1)
    packed = empty(case, packed_format("Q4_K"))
    with pytest.raises(ValueError, match="the up weight of expert 0"):
        packed.store_gguf(0, "up", rows[:, :-1].clone())
    with pytest.raises(ValueError, match="must come as codes"):
        packed.store(0, "up", case.weights["up"][0])
    rows[200, 2:4] = torch.tensor([0, 0x7C])
    with pytest.raises(ValueError, match="has a scale that is not finite"):
        packed.store_gguf(0, "up", rows)
    packed = empty(case, packed_format("IQ2_XS"))
    for codebook in (None, torch.zeros(256, 8).byte()):
        with pytest.raises(ValueError, match="the codebook of the up weight"):
            packed.store_gguf(0, "up", random_rows("IQ2_XS", 256, 256, 1), codebook)
    rows = random_rows("Q4_1", 256, 256, 1)
    rows[200, -18:-16] = torch.tensor([0, 0x7C])
    with pytest.raises(ValueError, match="has a scale that is not finite"):
        empty(case, packed_format("Q4_1")).store_gguf(0, "up", rows)
    packed = empty(case, WeightFormat("int8", "float32", 1, 128, reordered=True))
    with pytest.raises(ValueError, match="has a column outside its 2 groups"):
        packed.store_codes(0, "up", torch.zeros(256, 256).byte(), torch.ones(256, 2), column_groups=torch.arange(256))
