"""Dense linear layers in the experts' quantised formats."""

import copy
import io

import pytest
import torch
import transformers
from dense_support import (
    BATCHES,
    BF16,
    TOKENS,
    adapted,
    differentiate,
    linear_inputs,
    linear_reference,
    model_of,
    outcome,
)
from hf_support import relative_error
from reference import assert_close

import kt_kernel
from kt_kernel.models.dense._linear import plain_layer
from kt_kernel.ops.dense._linear import linear
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.weights._coded import CodedWeight

# Each format's relative error on normal weights, and its bytes for a weight.
FORMATS = {"fp8": (0.03, 1), "int8": (0.009, 1), "int4": (0.11, 0.57), "mxfp4": (0.13, 0.54)}
SIZES = {"hidden_size": 128, "head_dim": 64}


def quantised(**options):
    return kt_kernel.offload_experts(
        model_of("qwen3_moe", kernels=None, **SIZES), threads=1, dense_weights="int8", **options
    )


@pytest.mark.parametrize("coding", FORMATS)
@pytest.mark.parametrize("sizes", [(1, 192, 128, 0), (270, 200, 75, 4)])
def test_the_op_multiplies_by_the_values_that_the_weight_shows(tier, coding, sizes):
    torch.manual_seed(0)
    inputs, threads = linear_inputs(*sizes, has_bias=True), Threads(2)
    coded = CodedWeight.of(inputs["weight"], coding, threads)
    assert FORMATS[coding][0] / 3 < relative_error(coded, inputs["weight"]) < FORMATS[coding][0]

    def ours(x, weight, bias, a, b):
        return linear(x, plain_layer(x, coded, bias, threads)._replace(a=a, b=b, scale=1.5))

    inputs["weight"], trained = coded.unpack(), ["x", "a", "b"]
    wanted = differentiate(linear_reference, inputs, trained, torch.float64)
    assert_close(differentiate(ours, inputs, trained), wanted, 0.006)


@pytest.mark.parametrize("coding", FORMATS)
def test_the_codes_are_all_that_is_held(coding):
    coded = CodedWeight.of(torch.randn(256, 512), coding, Threads(1))
    assert coded.codes.nbytes < 1.01 * FORMATS[coding][1] * coded.numel()


def test_a_model_trains_as_stock_does_on_the_checkpoint_that_it_saves(tmp_path):
    model = quantised()
    coded = {name.split(".")[-2] for name, p in model.named_parameters() if isinstance(p, CodedWeight)}
    assert coded == {"q_proj", "k_proj", "v_proj", "o_proj"}
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16, experts_implementation="eager")
    stock = kt_kernel.offload_experts(stock, threads=1)
    found, wanted = (outcome(adapted(one), BATCHES["padded"]) for one in (model, stock))
    assert relative_error(found["logits"], wanted["logits"]) < 0.01
    assert relative_error(found["gradients"], wanted["gradients"]) < 0.05


def test_copies_casts_and_state_dicts_keep_the_values():
    model, other = quantised(), quantised()
    wanted = model(TOKENS).logits
    torch.save(model, file := io.BytesIO())
    other.model.layers[0].self_attn.q_proj.weight.copy_(torch.ones(128))
    assert not torch.equal(other(TOKENS).logits, wanted)
    other.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False), other):
        assert isinstance(twin.model.layers[0].self_attn.q_proj.weight, CodedWeight)
        assert torch.equal(twin(TOKENS).logits, wanted)
    weight = model.model.layers[0].self_attn.q_proj.weight
    values = weight.unpack()
    assert model.float()(TOKENS).logits.dtype == weight.dtype == torch.float32
    assert torch.equal(weight.unpack(), values.float())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda model: model.model.model.layers[0].self_attn.q_proj.weight[0].zero_(),
            "cannot write a quantised weight",
        ),
        (lambda model: model.model.model.layers[0].self_attn.requires_grad_(True), "cannot be trained"),
    ],
)
def test_a_change_that_the_codes_would_lose_is_refused(change, cause):
    with pytest.raises((RuntimeError, ValueError), match=cause):
        change(adapted(quantised()))


def test_an_option_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match="needs the dense kernels"):
        quantised(dense_kernels=False)
    with pytest.raises(ValueError, match="must be one of auto, fp8, int8, int4, mxfp4, not 'q4'"):
        kt_kernel.offload_experts(model_of("qwen3_moe", kernels=None), dense_weights="q4")
    with pytest.raises(ValueError, match="no linear layer on the CPU that can take it"):
        kt_kernel.offload_experts(model_of("qwen3_moe", kernels=None), dense_weights="int8")


@pytest.mark.filterwarnings("ignore:8-bit products")
@pytest.mark.parametrize("part", [{"weights": "int8"}, {"dense_weights": "int4"}])
def test_8_bit_products_reach_quantised_experts_and_dense_layers(part, tmp_path):
    model_of("qwen3_moe", kernels=None, **SIZES).save_pretrained(tmp_path)
    exact, rounded = (
        outcome(adapted(kt_kernel.from_pretrained(tmp_path, dtype=BF16, products=products, **part)), BATCHES["padded"])
        for products in ("auto", "int8")
    )
    assert 0 < relative_error(rounded["logits"], exact["logits"]) < 0.05
    assert 0 < relative_error(rounded["gradients"], exact["gradients"]) < 0.15
    with pytest.raises(ValueError, match="products must be one of auto, int8"):
        kt_kernel.from_pretrained(tmp_path, products=True)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("coding", FORMATS)
def test_an_adapter_merges_as_into_the_decoded_weights_and_an_unmerge_restores_the_codes(coding, safe_merge, settings):
    def query(model):
        return next(one for name, one in model.named_parameters() if "q_proj" in name and "lora" not in name)

    model = kt_kernel.offload_experts(model_of("qwen3_moe", kernels=None, **SIZES), threads=1, dense_weights=coding)
    (stock := model_of("qwen3_moe", kernels=None, **SIZES)).load_state_dict(model.state_dict())
    model, stock = adapted(model, **settings), adapted(stock, **settings)
    codes, before = query(model).codes.clone(), model(TOKENS).logits
    model.merge_adapter(safe_merge=safe_merge)
    assert relative_error(model(TOKENS).logits, before) < 0.04
    model.unmerge_adapter()
    assert torch.equal(query(model).codes, codes)
    assert torch.equal(model(TOKENS).logits, before)

    found, expected = (one.merge_and_unload(safe_merge=safe_merge).state_dict() for one in (model, stock))
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in found) < 2**-9


def test_a_merged_model_with_quantised_layers_saves_what_stock_loads(tmp_path):
    expected = (model := adapted(quantised()))(TOKENS).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert relative_error(stock(TOKENS).logits, expected) < 0.04
