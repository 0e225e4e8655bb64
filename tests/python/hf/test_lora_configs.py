"""What a `LoraConfig` reaches, and how PEFT's features behave on offloaded experts."""

import copy
import math

import peft
import pytest
import torch
from hf_support import (
    BF16_ERROR,
    EXPERT_PARAMETERS,
    PROJECTIONS,
    TOKENS,
    adapted,
    assert_other_logits,
    assert_same_logits,
    gradients,
    in_stock_peft,
    logits,
    lora_config,
    offloaded,
    randomise_adapters,
    relative_error,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.tuners.lora import LoraLayer
from tiny_models import INTERMEDIATE, tiny_model

import kt_kernel
from kt_kernel.adapters._targets import shortest_suffixes

ONE_LAYER = {"num_hidden_layers": 1}  # its router sees the same bits as stock's, and so chooses the same experts


def sizes(model):
    """{name: (rank, scale)} of everything adapted, by its name within the layers."""
    result = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            name = name.replace(".base_layer", "").partition("layers.")[2]
            name += f".{layer.parameter_name}" if hasattr(layer, "parameter_name") else ""
            result[name] = (layer.r["default"], round(layer.scaling["default"], 5))
    return result


def on_experts(model):
    return {name.replace("mlp.experts.", ""): size for name, size in sizes(model).items() if ".experts." in name}


def both_layers(gate_up, down):
    pairs = [("gate_up_proj", gate_up), ("down_proj", down)]
    return {f"{layer}.{name}": size for layer in (0, 1) for name, size in pairs if size}


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "mixtral", "granitemoe", "gpt_oss", "llama4_text"])
def test_all_linear_reaches_the_routed_experts_and_every_linear_layer_but_the_head_and_routers(family, tmp_path):
    model = adapted(family, target_modules="all-linear", lora_dropout=0.1)
    linear = [name for name, module in tiny_model(family).named_modules() if type(module) is torch.nn.Linear]
    routed = {name: size for name, size in sizes(model).items() if ".experts." in name}
    assert sizes(model).keys() - routed.keys() == {name.partition("layers.")[2] for name in linear if "layers" in name}
    assert sorted(routed.values()) == [(3, 2), (3, 2), (6, 2), (6, 2)]
    stock = in_stock_peft(model, tmp_path, family)
    assert sizes(stock) == sizes(model)
    assert_same_logits(logits(model), logits(stock))


@pytest.mark.parametrize(
    ("family", "config", "expected"),
    [
        ("qwen3_moe", {}, both_layers((3, 2), (3, 2))),
        ("qwen3_moe", {"target_modules": None, "target_parameters": ["down_proj"]}, both_layers(None, (3, 2))),
        ("qwen3_moe", {"target_modules": ["gate_up_proj"]}, both_layers((3, 2), None)),
        ("qwen3_moe", {"target_modules": ["experts"]}, both_layers((3, 2), (3, 2))),
        ("qwen3_moe", {"target_modules": ["q_proj"]}, {}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"]}, both_layers((6, 2), (3, 2))),
        ("mixtral", {"target_modules": r".*\.1\.block_sparse_moe\.experts\.\d+\.w2"}, {"1.down_proj": (3, 2)}),
        ("deepseek_v3", {"target_modules": r".*shared_experts\.\w+_proj"}, {}),
        ("deepseek_v3", {"target_modules": "all-linear", "exclude_modules": ["experts"]}, {}),
        ("deepseek_v3", {"target_modules": "all-linear", "exclude_modules": r".*\.experts\..*"}, {}),
        (
            "deepseek_v3",
            {"target_modules": PROJECTIONS, "layers_to_transform": [1]},
            {"1.gate_up_proj": (6, 2), "1.down_proj": (3, 2)},
        ),
        (
            "qwen3_moe",
            {"target_modules": PROJECTIONS, "use_rslora": True},
            both_layers((6, round(6 / math.sqrt(3), 5)), (3, round(6 / math.sqrt(3), 5))),
        ),
        (
            "deepseek_v3",
            {"target_modules": PROJECTIONS, "rank_pattern": {"(gate|up)_proj": 2}, "alpha_pattern": {"down_proj": 3}},
            both_layers((4, 3), (3, 1)),
        ),
        (
            "qwen3_moe",
            {"target_modules": PROJECTIONS, "rank_pattern": {"1.mlp.experts.gate_up_proj": 1, "experts.down_proj": 2}},
            both_layers((6, 2), (2, 3)) | {"1.gate_up_proj": (1, 6)},
        ),
    ],
)
def test_a_config_adapts_what_it_names_and_stock_peft_reads_the_save_alike(family, config, expected, tmp_path):
    model = adapted(family, **config)
    assert on_experts(model) == expected
    stock = in_stock_peft(model, tmp_path, family)
    assert sizes(stock) == sizes(model)
    assert_same_logits(logits(model), logits(stock))


def test_granites_older_names_reach_its_experts():
    model = adapted("granitemoe", target_modules=["input_linear", "output_linear"])
    assert list(sizes(model).values()) == [(3, 2)] * 4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_targeting_only_the_up_projection_leaves_the_gate_as_it_was(family, tmp_path):
    config = lora_config(target_modules=["up_proj"], init_lora_weights=False)
    kt_kernel.get_peft_model(offloaded(family), config).save_pretrained(tmp_path)
    model = kt_kernel.load_adapter(offloaded(family), tmp_path, is_trainable=True)
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.05)
    gradients(model)
    optimizer.step()
    stock = in_stock_peft(model, tmp_path, family)
    assert_same_logits(logits(model), logits(stock))
    before = tiny_model(family).state_dict()
    for name, merged in stock.merge_and_unload().state_dict().items():
        if name.endswith("experts.gate_up_proj"):
            changed = (merged != before[name]).any(0).any(1 if family == "qwen3_moe" else 0).tolist()
            is_up = [False, True] * INTERMEDIATE
            assert changed == (is_up if family == "gpt_oss" else sorted(is_up))


def test_three_experts_of_rank_two_are_not_mixed_up(tmp_path):
    options = {"num_experts": 3} | ONE_LAYER
    model = adapted(model_options=options, r=2)
    stock = in_stock_peft(model, tmp_path, **options)
    assert_same_logits(logits(model), logits(stock))
    with torch.no_grad():  # the likely mistake: reading B with the rank as its fastest index
        b = stock.get_parameter("base_model.model.model.layers.0.mlp.experts.lora_B.default.weight")
        b.copy_(b.unflatten(1, (3, 2)).mT.flatten(1))
    assert_other_logits(logits(model), logits(stock))


@pytest.mark.parametrize(
    ("family", "router"), [("qwen3_moe", "gate"), ("gpt_oss", "router"), ("llama4_text", "router")]
)
@pytest.mark.parametrize("how", ["lora", "unfrozen", "modules_to_save"])
def test_the_router_gets_its_true_gradient(family, router, how, tmp_path):
    config = {"target_modules": [router] if how == "lora" else [], "target_parameters": EXPERT_PARAMETERS}
    config["modules_to_save"] = [router] if how == "modules_to_save" else None
    model = adapted(family, model_options=ONE_LAYER, **config)
    stock = in_stock_peft(model, tmp_path, family, **ONE_LAYER)
    for name, parameter in [*model.named_parameters(), *stock.named_parameters()]:
        if how == "unfrozen" and name.endswith(f".{router}.weight"):
            parameter.requires_grad_()
    actual, expected = gradients(model), gradients(stock)
    assert actual.keys() == expected.keys()
    assert any(f".{router}." in name for name in expected)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 2 * BF16_ERROR, name


def test_named_adapters_switch_combine_disable_and_save_as_in_stock_peft(tmp_path):
    model = adapted(target_modules=PROJECTIONS)
    model.add_adapter("other", lora_config(target_modules=PROJECTIONS, r=5, lora_alpha=4))
    stock = in_stock_peft(randomise_adapters(model, seed=1, only=".other."), tmp_path)
    stock.load_adapter(tmp_path / "other", "other", strict_adapter_check="error")
    seen = [logits(tiny_model())]
    for active in (["other"], ["default", "other"], ["default"]):
        for each in (model, stock):
            each.base_model.set_adapter(active)
        assert_same_logits(logits(model), logits(stock))
        for earlier in seen:
            assert_other_logits(logits(model), earlier)
        seen.append(logits(model))
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(offloaded()))
    model.delete_adapter("other")
    assert torch.equal(logits(model), seen[-1])


def test_a_second_adapter_from_the_firsts_config_has_the_same_targets():
    model = adapted("deepseek_v3", target_modules="all-linear")
    model.add_adapter("ref", model.peft_config["default"])
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    first = {name.replace(".default.", ".ref."): shape for name, shape in shapes.items() if ".default." in name}
    assert first == {name: shape for name, shape in shapes.items() if ".ref." in name}


def test_an_edited_copy_of_an_up_only_config_reaches_the_gate_too():
    config = adapted(target_modules=["up_proj"]).peft_config["default"]
    config.target_parameters, config.target_modules = None, {"gate_proj", "up_proj"}
    model = randomise_adapters(kt_kernel.get_peft_model(offloaded(), config))
    assert all(grad.any(1).all() for name, grad in gradients(model).items() if "lora_B" in name)


def test_merging_and_unmerging_keep_the_logits():
    model = adapted()
    before = logits(model)
    model.merge_adapter(safe_merge=True)
    assert_same_logits(logits(model), before)
    with model.disable_adapter():
        assert_same_logits(logits(model), logits(tiny_model()))
    assert_same_logits(logits(model), before)


def test_a_safe_merge_of_a_broken_adapter_changes_no_expert():
    model = adapted(target_modules=["down_proj"])
    model.get_parameter("base_model.model.model.layers.0.mlp.experts.lora_A.default.weight").data[-1, 0] = math.nan
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts\.down_proj non-finite"):
        model.merge_adapter(safe_merge=True)
    assert torch.equal(logits(model.unload()), logits(offloaded()))


def test_dropout_obeys_the_seed_and_is_off_in_eval_mode():
    model = adapted(target_modules=PROJECTIONS, lora_dropout=0.5)

    def dropped(seed):
        torch.manual_seed(seed)
        return model.train()(input_ids=TOKENS).logits

    assert torch.equal(dropped(0), dropped(0))
    assert_other_logits(dropped(0), dropped(1))
    assert torch.equal(logits(model), logits(adapted(target_modules=PROJECTIONS)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_dropout_mask_and_the_gradients(reentrant):
    model = adapted(lora_dropout=0.3)
    torch.manual_seed(0)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(0)
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)


def test_skip_lora_uses_the_expert_adapters_in_forward_only_and_keeps_them_frozen(tmp_path):
    exact, model = adapted(model_options=ONE_LAYER), adapted(model_options=ONE_LAYER, skip_lora=True)
    assert torch.equal(logits(model), logits(exact))
    model.save_pretrained(tmp_path)
    model = kt_kernel.load_adapter(offloaded(**ONE_LAYER), tmp_path, is_trainable=True)
    with model.disable_adapter():
        pass
    model.set_adapter("default")
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert trainable == [name for name in gradients(exact) if "q_proj" in name]
    skipped, true = gradients(model), gradients(exact)
    assert all(relative_error(skipped[name], true[name]) > 3 * BF16_ERROR for name in trainable)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported on routed experts"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"modules_to_save": ["experts"]}, "modules_to_save has 'experts'"),
        ({"modules_to_save": ["lm_head", "mlp"]}, "modules_to_save has 'mlp'"),
        ({"r": 513}, "must be from 1 to 512"),
        ({"lora_dropout": 1.0}, "lora_dropout must be"),
        ({"target_modules": ["nothing"]}, "targets nothing"),
        ({"target_parameters": ["experts.gate_proj"]}, "no such parameter"),
        ({"target_modules": ["experts.2.down_proj"]}, "treats the experts of .* differently"),
        ({"target_modules": PROJECTIONS, "rank_pattern": {"up_proj": 1}}, "alpha / rank must be equal"),
        ({"target_modules": ["gate"], "lora_dropout": 0.1}, r"lora_dropout to .*gate\.weight"),
    ],
)
def test_a_config_that_cannot_be_met_is_refused_and_the_model_stays_usable(config, message):
    model = offloaded()
    with pytest.raises(ValueError, match=message):
        kt_kernel.get_peft_model(model, lora_config(**config))
    assert on_experts(kt_kernel.get_peft_model(model, lora_config())) == both_layers((3, 2), (3, 2))


def test_the_callers_config_is_not_changed_and_an_unused_pattern_is_reported():
    config = lora_config(target_modules="all-linear", rank_pattern={"typo": 2})
    before = copy.deepcopy(config)
    with pytest.warns(UserWarning, match="typo"):
        kt_kernel.get_peft_model(offloaded(), config)
    assert config == before


def test_calls_in_the_wrong_order_are_errors_that_say_what_to_call():
    with pytest.raises(ValueError, match="offload_experts first"):
        kt_kernel.get_peft_model(tiny_model(), lora_config())
    with pytest.raises(ValueError, match="offload before adding adapters"):
        kt_kernel.offload_experts(peft.get_peft_model(tiny_model(), lora_config()))
    with pytest.raises(ValueError, match="add_adapter"):
        kt_kernel.get_peft_model(adapted(), lora_config())


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.lists(st.sampled_from("abc"), min_size=3, max_size=3).map(".".join), st.booleans()))
def test_shortened_targets_match_exactly_the_names_that_were_meant(is_target):
    meant = {name for name in is_target if is_target[name]}
    suffixes = shortest_suffixes(is_target, meant)
    assert {name for name in is_target if any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)} == meant
