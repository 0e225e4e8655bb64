import pytest
import torch
from dense_support import BF16, differentiate, layer_of, linear_inputs, linear_reference
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_same_bits

from kt_kernel.ops.dense._linear import linear


def ours(inputs, trained=None, **options):
    return differentiate(lambda x, **parameters: linear(x, layer_of(**parameters, **options)), inputs, trained)


def exact(inputs, trained=None, kept=1):
    return differentiate(lambda **tensors: linear_reference(**tensors, kept=kept), inputs, trained, torch.float64)


@pytest.mark.parametrize(
    "sizes", [(1, 33, 7, 2), (37, 130, 67, 0), (300, 1152, 192, 8), (70, 64, 1100, 70), (777, 131, 790, 3)]
)
def test_result_and_every_gradient_match_float64(tier, sizes):
    torch.manual_seed(0)
    inputs = linear_inputs(*sizes, has_bias=True)
    assert_close(ours(inputs), exact(inputs), 0.006)


@settings(max_examples=25)
@given(
    sizes=st.tuples(st.integers(8, 530), st.integers(8, 300), st.integers(8, 300), st.integers(4, 20)),
    trained=st.sets(st.sampled_from(["x", "weight", "a", "b"]), min_size=1),
)
def test_any_sizes_and_any_choice_of_gradients(sizes, trained):
    torch.manual_seed(0)
    inputs = linear_inputs(*sizes)
    assert_close(ours(inputs, sorted(trained)), exact(inputs, sorted(trained)), 0.006)


def test_bits_do_not_depend_on_the_threads(tier):
    torch.manual_seed(0)
    inputs = linear_inputs(300, 320, 1280, 8)
    assert_same_bits(ours(inputs), ours(inputs, threads=5))


def test_strided_tensors_give_the_same_bits():
    torch.manual_seed(0)
    inputs = linear_inputs(20, 48, 40, 4)
    strided = inputs | {"x": inputs["x"].repeat(1, 2)[:, :48], "weight": inputs["weight"].T.contiguous().T}
    assert_same_bits(ours(inputs), ours(strided))


def test_dropout_masks_the_adapter_alone_and_backward_has_the_same_mask(tier):
    torch.manual_seed(0)
    rows, features, options = 300, 72, {"dropout": 0.25, "seed": torch.tensor(7)}
    identity, zero = torch.eye(features), torch.zeros(features, features, dtype=BF16)
    seen = linear(torch.ones(rows, features, dtype=BF16), layer_of(zero, None, identity, identity, **options))
    assert seen.unique().tolist() == [0, 2]
    assert abs(float((seen == 0).float().mean()) - 0.25) < 0.02
    assert len(seen.unique(dim=0)) == rows
    inputs = linear_inputs(rows, features, 90, 6)
    assert_close(ours(inputs, **options), exact(inputs, kept=seen.double() / 1.5), 0.006)


def test_the_op_passes_torchs_own_checks():
    inputs = {name: tensor.requires_grad_() for name, tensor in linear_inputs(9, 16, 12, 2, has_bias=True).items()}
    torch.library.opcheck(torch.ops.kt_moe.linear, (inputs.pop("x"), *layer_of(**inputs)))


def test_a_wrong_shape_is_refused_by_name():
    inputs = linear_inputs(9, 16, 12, 2)
    with pytest.raises(ValueError, match=r"B must have shape \[12, 2\], not \[11, 2\]"):
        ours(inputs | {"b": inputs["b"][1:]})


@pytest.mark.parametrize("sizes", [(770, 130, 20, 2), (770, 20, 130, 2), (770, 160, 130, 2)], ids=str)
def test_many_rows_with_a_depth_that_is_no_whole_block(tier, sizes):
    torch.manual_seed(0)
    inputs = linear_inputs(*sizes, has_bias=True)
    assert_close(ours(inputs), exact(inputs), 0.006)


def test_weights_that_are_packed_in_several_slices():
    torch.manual_seed(0)
    inputs = linear_inputs(770, 2100, 2050, 2, has_bias=True)
    assert_close(ours(inputs, ["x"]), differentiate(linear_reference, inputs, ["x"], torch.float32), 0.006)
