"""transformers' gated delta, KDA and Mamba-2 layers, on our kernel and stock."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from tiny_models import SCANNED, randomise, tiny_config, tiny_model

import kt_kernel
from kt_kernel.models.dense._delta_rule import FAMILIES, DeltaRule, KimiDelta
from kt_kernel.models.dense._mamba import Mamba2
from kt_kernel.models.dense._modules import convert
from kt_kernel.models.dense._recurrent import Recurrent
from kt_kernel.ops.dense._threads import Threads

SIZES = {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_head_dim": 32}
MODELS = {"qwen3_5_moe_text": SIZES, "qwen3_next": SIZES} | SCANNED
KDA = ["kimi_linear", "bailing_hybrid", "glm5_next"]
MAMBA = ["nemotron_h", "granitemoehybrid"]
MIXINS = [DeltaRule, KimiDelta, Mamba2]
TOKENS = torch.randint(3, 259, (2, 41), generator=torch.Generator().manual_seed(1))
HAS_TODAYS_CACHE = hasattr(transformers.Cache, "get_recurrent_states_to_keep")


def with_varied_weights(module):
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, 0)
            elif name.endswith(("bias", "D")):
                parameter.normal_()
            elif name.endswith("norm.weight"):
                parameter.normal_(1, 0.3)
    return module


def layer_of(family, **settings):
    if family in KDA + MAMBA and not HAS_TODAYS_CACHE:
        pytest.skip("older versions of these layers run stock")
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    endings = "GatedDeltaNet", "DeltaAttention", "TextLinearAttention", "Mamba2Mixer", "MambaLayer"
    (kind,) = (kind for name, kind in vars(source).items() if name.endswith(endings))
    name = f"{family}_text" if f"{family}_text" in transformers.CONFIG_MAPPING else family
    config = tiny_config(name, **SCANNED.get(family, {}))
    vars(config).update(SIZES | settings)
    torch.manual_seed(0)
    return with_varied_weights(randomise(kind(config, 0)))


def model_of(family):
    torch.manual_seed(0)
    model = tiny_model(family, **MODELS[family])
    return with_varied_weights(model) if family in SCANNED else model


def taken(module):
    convert(holder := torch.nn.Sequential(copy.deepcopy(module)), MIXINS, Threads(1))
    assert any(isinstance(part, Recurrent) for part in holder.modules())
    return holder[0]


def kernel_calls(function):
    with kt_kernel.profile() as profile:
        result = function()
    return result, sum(stage.calls for name, stage in profile.stages.items() if name.startswith("scan"))


def step(layer, dtype=torch.float32, **arguments):
    generator = torch.Generator().manual_seed(2)
    x, grad = torch.randn(2, 2, 41, layer.hidden_size, generator=generator).bfloat16().to(dtype)
    output = layer(hidden_states=x.requires_grad_(), **arguments)
    output.backward(grad.to(output.dtype))
    return {"output": output.detach(), "x": x.grad} | {name: p.grad for name, p in layer.named_parameters()}


def assert_close(actual, expected, tolerance):
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= tolerance * value.norm(), name


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in (*FAMILIES, *KDA, *MAMBA)),
        ("qwen4_moe", {"output_gate_type": "sigmoid"}),
        ("bailing_hybrid", {"kda_safe_gate": False}),
        ("glm5_next", {"linear_lower_bound": None}),
        ("nemotron_h", {"use_bias": True, "use_conv_bias": False, "time_step_limit": (0.3, 1.5)}),
    ],
)
def test_each_family_gives_stocks_output_and_every_gradient(family, settings):
    stock = layer_of(family, **settings)
    mask = torch.ones(2, 41, dtype=torch.long)
    mask[0, :6] = mask[1, 20:22] = mask[1, -3:] = 0
    actual, calls = kernel_calls(lambda: step(taken(stock), attention_mask=mask))
    assert calls == 2
    assert_close(actual, step(stock, attention_mask=mask), 1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "kimi_linear", *MAMBA])
def test_bf16_layers_and_autocast_stay_near_fp32(family):
    stock = layer_of(family).bfloat16().float()
    ours, halved = taken(stock), taken(stock).bfloat16()
    expected = step(stock)
    actual, calls = kernel_calls(lambda: step(halved, torch.bfloat16))
    assert calls == 2 and all(tensor.dtype == torch.bfloat16 for tensor in actual.values())
    assert_close(actual, expected, 0.03)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(step(ours), expected, 0.03)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_moe", {"linear_key_head_dim": 24}),
        ("qwen3_5_moe", {"hidden_act": "gelu"}),
        ("kimi_linear", {"linear_head_dim": 24}),
        ("nemotron_h", {"ssm_state_size": 8}),
    ],
)
def test_a_layer_that_the_kernel_lacks_is_left_alone(family, settings):
    layer = layer_of(family, **settings)
    convert(layer, MIXINS, Threads(1))
    assert not isinstance(layer, Recurrent)


def test_a_layer_with_another_norm_or_one_more_part_is_left_alone():
    layers = torch.nn.ModuleList(map(layer_of, ["nemotron_h", "nemotron_h", "kimi_linear", "nemotron_h"]))
    layers[0].norm.group_size *= 2
    layers[1].register_buffer("multipliers", torch.ones(4))
    layers[2].o_norm.forward = lambda x, gate: x * gate.sigmoid()
    convert(layers, MIXINS, Threads(1))
    assert [isinstance(layer, Recurrent) for layer in layers] == [False, False, False, True]


def test_kdas_forget_gate_keeps_only_its_projection_for_backward_unless_it_has_a_hook():
    def kept_by(layer):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
            layer(torch.ones(1, 41, layer.hidden_size, requires_grad=True))
        return kept.count((1, 41, layer.num_heads, layer.head_dim))

    ours = taken(stock := layer_of("kimi_linear"))
    assert kept_by(ours) == 1
    for layer in (ours, stock):
        layer.forget_gate.register_forward_hook(lambda _, __, decays: 2 * decays)
    assert kept_by(ours) > 1
    assert_close(step(ours), step(stock), 1e-4)


def test_another_dtype_and_a_norm_that_is_hooked_or_wrapped_run_stock():
    stock = layer_of("qwen3_5_moe")
    actual, calls = kernel_calls(lambda: step(taken(stock).double(), torch.float64))
    assert calls == 0 and actual["output"].dtype == torch.float64
    ours = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["out_proj"]), taken(stock))
    assert kernel_calls(lambda: step(ours))[1] == 2
    with ours.norm.register_forward_hook(lambda *_: None):
        assert kernel_calls(lambda: step(ours))[1] == 0
    ours.norm = peft.utils.ModulesToSaveWrapper(ours.norm, "default")
    assert kernel_calls(lambda: step(ours))[1] == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_a_copy_runs_the_kernel_on_its_own_weights(family, duplicate):
    stock = layer_of(family)
    ours = taken(stock)
    twin = duplicate(ours)
    torch.nn.init.zeros_(getattr(ours, ours.norm_name).weight)
    actual, calls = kernel_calls(lambda: step(twin))
    assert calls == 2
    assert_close(actual, step(stock), 1e-4)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("prompt", [2, 41])
def test_generation_with_a_cache_gives_stocks_tokens_and_logits(family, prompt):
    stock = model_of(family)
    mask = torch.ones_like(TOKENS[:, :prompt])
    mask[0, : prompt // 2] = 0
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    expected = stock.generate(TOKENS[:, :prompt], attention_mask=mask, **options)
    actual, calls = kernel_calls(lambda: taken(stock).generate(TOKENS[:, :prompt], attention_mask=mask, **options))
    assert calls == 6 * HAS_TODAYS_CACHE
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not HAS_TODAYS_CACHE, reason="older caches run stock")
@pytest.mark.parametrize("family", MODELS)
def test_gradients_cross_a_cache_from_one_call_to_the_one_before(family):
    stock = model_of(family)
    ours = taken(stock)
    stock(TOKENS, use_cache=False).logits[:, 30:].square().sum().backward()
    cache = ours(TOKENS[:, :30], use_cache=True).past_key_values
    ours(TOKENS[:, 30:], cache=cache).logits.square().sum().backward()
    actual, expected = ({name: p.grad for name, p in model.named_parameters()} for model in (ours, stock))
    assert_close(actual, expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_next", *(pytest.param(one, marks=pytest.mark.slow) for one in ("kimi_linear", "nemotron_h"))]
)
def test_a_layer_compiles_into_one_graph(family):
    stock = layer_of(family)
    ours = taken(stock)
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_close(step(ours), step(stock), 1e-4)
