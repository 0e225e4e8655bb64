"""Dense linear layers in the experts' quantised formats."""

import copy
import io
import pickle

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
from gguf_blocks import decoded_types, dequantise, random_rows
from hf_support import relative_error
from reference import assert_close

import kt_kernel
from kt_kernel.checkpoint.gguf._types import packed_format, store_rows
from kt_kernel.models.dense._linear import plain_layer
from kt_kernel.models.dense._quantising import quantised_parameter
from kt_kernel.ops._formats import WeightFormat
from kt_kernel.ops._store import PackedLinear
from kt_kernel.ops.dense._linear import linear
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.weights._linear import LinearSource, packed_linear_of
from kt_kernel.weights._tensor import frozen_parameter

# Each format's relative error on normal weights, and its bytes for a weight.
FORMATS = {"fp8": (0.03, 1), "int8": (0.009, 1), "int4": (0.11, 0.57), "mxfp4": (0.13, 0.54)}
SIZES = {"hidden_size": 128, "head_dim": 64}


def quantised(**options):
    return kt_kernel.offload_experts(
        model_of("qwen3_moe", kernels=None, **SIZES), threads=1, dense_weights="int8", **options
    )


def dequantised_outcome(model):
    """That of stock transformers in FP32, on the values that the model's weights decode to."""
    (stock := model_of("qwen3_moe", torch.float32, kernels=None, **SIZES)).load_state_dict(model.state_dict())
    return outcome(adapted(stock), BATCHES["padded"])


def assert_near(found, wanted, logits, gradients):
    """BF16 activations alone put this model's logits 1% from those in FP32, and its gradients 1.6%."""
    assert relative_error(found["logits"], wanted["logits"]) < logits
    assert relative_error(found["gradients"], wanted["gradients"]) < gradients


def through_the_op(weight, inputs, threads):
    def ours(x, bias, a, b, **_):
        return linear(x, plain_layer(x, weight, bias, threads)._replace(a=a, b=b, scale=1.5))

    return differentiate(ours, inputs, ["x", "a", "b"])


def assert_multiplies_by(values, weight, inputs):
    wanted = differentiate(linear_reference, inputs | {"weight": values}, ["x", "a", "b"], torch.float64)
    assert torch.equal(weight, values)
    assert_close(through_the_op(weight, inputs, Threads(2)), wanted, 0.006)


def gguf_weight(kind, outputs, inputs):
    """The parameter, and the values that the `gguf` package decodes."""
    rows = random_rows(kind, outputs, inputs, inputs**-0.5)
    store_rows(packed := PackedLinear(outputs, inputs, weight_format=packed_format(kind)), 0, "linear", kind, rows)
    return frozen_parameter(LinearSource(packed), BF16), dequantise(rows, kind).bfloat16()


@pytest.mark.parametrize("coding", FORMATS)
@pytest.mark.parametrize("sizes", [(1, 192, 128, 0), (270, 200, 75, 4)])
def test_the_op_multiplies_by_the_values_that_the_weight_shows(tier, coding, sizes):
    torch.manual_seed(0)
    inputs = linear_inputs(*sizes, has_bias=True)
    weight = quantised_parameter(inputs["weight"], coding, Threads(2))
    assert FORMATS[coding][0] / 3 < relative_error(weight, inputs["weight"]) < FORMATS[coding][0]
    assert_multiplies_by(weight.unpack(), weight, inputs)


@pytest.mark.parametrize("kind", decoded_types())
def test_a_linear_layer_keeps_any_gguf_type(tier, kind):
    torch.manual_seed(0)
    weight, values = gguf_weight(kind, 75, 512)
    for rows in (1, 70):
        assert_multiplies_by(values, weight, linear_inputs(rows, 512, 75, 4 * (rows > 1)))


def test_a_linear_layer_keeps_given_codes():
    torch.manual_seed(0)
    codes, scales = torch.randint(-127, 128, (75, 200), dtype=torch.int8), torch.rand(75, 1) / 500
    packed = PackedLinear(75, 200, weight_format=WeightFormat("int8", "float32"))
    weight, inputs = frozen_parameter(LinearSource(packed), BF16), linear_inputs(9, 200, 75, 4)
    with pytest.raises(RuntimeError, match="the linear weight was never loaded"):
        through_the_op(weight, inputs, Threads(1))
    packed.store_codes(0, "linear", codes, scales)
    assert_multiplies_by((codes * scales).bfloat16(), weight, inputs)


def test_a_format_that_nothing_quantises_to_survives_a_pickle_and_its_own_values():
    weight, values = gguf_weight("Q4_K", 75, 512)
    weight.copy_(values)
    with pytest.raises(ValueError, match="must come as codes"):
        weight.copy_(-values)
    twin = pickle.loads(pickle.dumps(weight))
    assert packed_linear_of(twin).weight_format == packed_format("Q4_K")
    assert torch.equal(twin, values)


def test_a_write_spares_clones_and_reaches_what_is_saved_next():
    weight = quantised_parameter(torch.ones(64, 64), "int4", Threads(1))
    entry, clone = weight.detach(), weight.clone()
    before = pickle.loads(pickle.dumps(entry))
    weight.copy_(torch.zeros(()))
    assert before.all() and torch.equal(clone, before)
    assert not pickle.loads(pickle.dumps(entry)).any()


@pytest.mark.parametrize("coding", FORMATS)
def test_the_codes_are_all_that_is_held(coding):
    weight = quantised_parameter(torch.randn(1024, 1024), coding, Threads(1))
    assert packed_linear_of(weight).nbytes < 1.01 * FORMATS[coding][1] * weight.numel()


def test_a_model_trains_as_stock_does_on_the_checkpoint_that_it_saves(tmp_path):
    model = quantised()
    coded = {name.split(".")[-2] for name, p in model.named_parameters() if packed_linear_of(p)}
    assert coded == {"q_proj", "k_proj", "v_proj", "o_proj"}
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16, experts_implementation="eager")
    found = outcome(adapted(model), BATCHES["padded"])
    assert_near(found, dequantised_outcome(stock), 0.015, 0.025)
    assert_near(found, outcome(adapted(kt_kernel.offload_experts(stock, threads=1)), BATCHES["padded"]), 0.01, 0.025)


def test_copies_casts_and_state_dicts_keep_the_values():
    model, other = quantised(), quantised()
    wanted = model(TOKENS).logits
    torch.save(model, file := io.BytesIO())
    other.model.layers[0].self_attn.q_proj.weight.copy_(torch.ones(128))
    assert not torch.equal(other(TOKENS).logits, wanted)
    other.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False), other):
        assert packed_linear_of(twin.model.layers[0].self_attn.q_proj.weight)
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
@pytest.mark.parametrize("coding", ["int8", "int4", "mxfp4"])
def test_8_bit_products_lose_only_the_rounding_of_the_rows(tier, coding):
    """Rounding 256 normal values to codes up to 127 costs 0.7%, and rescaling INT4's groups about as much."""
    torch.manual_seed(0)
    inputs = linear_inputs(70, 512, 320, 0)
    weight = quantised_parameter(inputs["weight"], coding, Threads(2))
    wanted = differentiate(linear_reference, inputs | {"weight": weight.unpack()}, ["x"], torch.float64)
    found = through_the_op(weight, inputs, Threads(2, products="int8"))
    assert all(0.005 < relative_error(found[name], wanted[name]) < 0.013 for name in wanted)


@pytest.mark.filterwarnings("ignore:8-bit products")
@pytest.mark.parametrize(
    ("part", "bounds"), [({"weights": "int8"}, (0.02, 0.03)), ({"dense_weights": "int4"}, (0.04, 0.06))]
)
def test_8_bit_products_reach_quantised_experts_and_dense_layers(part, bounds, tmp_path):
    model_of("qwen3_moe", kernels=None, **SIZES).save_pretrained(tmp_path)
    models = [kt_kernel.from_pretrained(tmp_path, dtype=BF16, products=kind, **part) for kind in ("auto", "int8")]
    wanted = dequantised_outcome(models[0])
    exact, rounded = (outcome(adapted(model), BATCHES["padded"]) for model in models)
    assert not torch.equal(rounded["logits"], exact["logits"])
    assert_near(exact, wanted, 0.015, 0.025)
    assert_near(rounded, wanted, *bounds)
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
    codes, before = packed_linear_of(query(model)), model(TOKENS).logits
    model.merge_adapter(safe_merge=safe_merge)
    assert relative_error(model(TOKENS).logits, before) < 0.04
    model.unmerge_adapter()
    assert packed_linear_of(query(model)) is codes
    assert torch.equal(model(TOKENS).logits, before)

    found, expected = (one.merge_and_unload(safe_merge=safe_merge).state_dict() for one in (model, stock))
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in found) < 2**-9


def test_a_merged_model_with_quantised_layers_saves_what_stock_loads(tmp_path):
    expected = (model := adapted(quantised()))(TOKENS).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert relative_error(stock(TOKENS).logits, expected) < 0.04
