"""PEFT's and TRL's own calls on packed experts. tests/python/frameworks runs this on the oldest versions too."""

import json

import peft
import pytest
import torch
import trl
from datasets import Dataset
from hf_support import (
    BF16_ERROR,
    EXPERT_PARAMETERS,
    PROJECTIONS,
    DenseStacks,
    assert_other_logits,
    assert_same_logits,
    edit_json,
    edit_tensors,
    gradients,
    logits,
    lora_config,
    offloaded,
    randomise_adapters,
    relative_error,
)
from tiny_models import EXPERTS, HIDDEN, VOCABULARY, tiny_model, tiny_tokenizer, write_tiny_checkpoint

import kt_kernel

ONE_LAYER = {"num_hidden_layers": 1}


def both(family="qwen3_moe", model_options=None, **settings):
    """Ours and stock's, through the same call."""
    models = (make(family, **model_options or {}) for make in (offloaded, tiny_model))
    return [randomise_adapters(peft.get_peft_model(model, lora_config(**settings))) for model in models]


def shapes(model):
    return {name: (parameter.shape, parameter.requires_grad) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_get_peft_model_gives_stocks_parameters_counts_and_gradients(family):
    model, stock = both(family, ONE_LAYER)
    assert shapes(model) == shapes(stock)
    assert model.get_nb_trainable_parameters() == stock.get_nb_trainable_parameters()
    actual, expected = gradients(model), gradients(stock)
    assert actual.keys() == expected.keys()
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 2 * BF16_ERROR


@pytest.mark.parametrize("square", [False, True])
def test_adapters_pass_both_ways_through_from_pretrained(square, tmp_path):
    options = {"moe_intermediate_size": HIDDEN // 2} if square else {}
    model, stock = both(model_options=options)
    for saver, fresh in ((stock, offloaded), (randomise_adapters(model, seed=1), tiny_model)):
        saver.save_pretrained(folder := tmp_path / fresh.__name__)
        assert_same_logits(logits(peft.PeftModel.from_pretrained(fresh(**options), folder)), logits(saver))


@pytest.mark.parametrize("square", [False, True])
def test_an_adapter_of_a_peft_that_holds_a_and_b_the_other_way_round_loads(square, tmp_path):
    options = {"moe_intermediate_size": HIDDEN // 2} if square else {}
    _, stock = both(model_options=options)
    stock.save_pretrained(tmp_path)

    def turn(tensors):
        for key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
            a, b = tensors[key].unflatten(0, (EXPERTS, -1)), tensors[other := key.replace("_A", "_B")]
            tensors[key] = b.unflatten(1, (-1, EXPERTS)).permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[other] = a.permute(2, 1, 0).flatten(1).contiguous()

    edit_tensors(tmp_path / "adapter_model.safetensors", turn)
    edit_json(tmp_path / "adapter_config.json", peft_version="0.22.0" if peft.__version__ < "0.19" else "0.18.1")
    model = peft.PeftModel.from_pretrained(offloaded(**options), tmp_path)
    assert_same_logits(logits(model), logits(stock))
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["peft_version"] == peft.__version__


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_with_two_adapters_dropout_and_checkpointing_makes_no_dense_stack(reentrant):
    model, stock = both()
    with DenseStacks(stock) as stacks:
        gradients(stock)
    assert stacks.count >= 8  # so the count does see them

    model = peft.get_peft_model(offloaded(), lora_config(target_modules="all-linear", lora_dropout=0.1))
    model.add_adapter("other", lora_config(target_modules=PROJECTIONS, r=2, lora_dropout=0.1))
    model.base_model.set_adapter(["default", "other"])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    with DenseStacks(randomise_adapters(model)) as stacks, kt_kernel.profile() as profile:
        found = gradients(model)
    assert stacks.count == 0
    assert profile.flops > 0
    assert sum(".experts." in name and bool(grad.any()) for name, grad in found.items()) == 2 * 2 * 2 * 2


def test_a_second_adapter_must_cover_the_same_stacks_as_the_first():
    model, _ = both()
    with pytest.raises(ValueError, match="same stacks"):
        model.add_adapter("other", lora_config(target_modules=["down_proj"]))
    assert list(model.peft_config) == ["default"]


@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_two_hundred_merges_and_unmerges_leave_the_experts_as_they_were(weights):
    base = kt_kernel.offload_experts(tiny_model(), weights)
    before, untouched = logits(base), base.model.layers[0].mlp.experts.down_proj + 0
    model = randomise_adapters(kt_kernel.get_peft_model(base, lora_config(target_modules=PROJECTIONS)))
    adapted = logits(model)
    for _ in range(200):
        model.merge_adapter()
        model.unmerge_adapter()
    model.merge_adapter()
    assert_same_logits(logits(model), adapted)
    assert relative_error(base.model.layers[0].mlp.experts.get_base_layer().down_proj, untouched) > 0.1
    model.unmerge_adapter()
    assert torch.equal(logits(model.unload()), before)


def test_merged_weights_are_stocks():
    for merge in ("merge_adapter", "merge_and_unload"):
        model, stock = both("gpt_oss")
        for each in (model, stock):
            getattr(each, merge)()
        torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=2**-8, atol=1e-6)


NEW_TOKENS = [VOCABULARY, VOCABULARY + 1]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head"], "target_parameters": EXPERT_PARAMETERS},
        {"trainable_token_indices": NEW_TOKENS},
        {"trainable_token_indices": {"embed_tokens": NEW_TOKENS}, "modules_to_save": ["norm"]},
        {},
    ],
)
def test_every_way_to_train_new_tokens_survives_a_save(settings, tied, tmp_path):
    checkpoint = write_tiny_checkpoint(tmp_path / "model", tie_word_embeddings=tied)

    def resized():
        model = kt_kernel.from_pretrained(checkpoint)
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
        return model

    model = kt_kernel.get_peft_model(resized(), lora_config(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn(parameter.shape))
    model.save_pretrained(tmp_path / "adapter")
    assert_other_logits(logits(model), logits(resized()))
    for load in (kt_kernel.load_adapter, peft.PeftModel.from_pretrained):
        assert torch.equal(logits(load(resized(), tmp_path / "adapter")), logits(model))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_all_linear_beside_one_layers_experts_adapts_what_stock_peft_adapts(family):
    one_layer = [f"layers.1.mlp.{name}" for name in EXPERT_PARAMETERS]
    model, stock = both(family, target_modules="all-linear", target_parameters=one_layer)
    assert shapes(model) == shapes(stock)


def test_our_get_peft_model_takes_stocks_arguments():
    options = {"adapter_name": "a", "autocast_adapter_dtype": False, "revision": "v1"}
    model = kt_kernel.get_peft_model(offloaded(dtype=torch.bfloat16), lora_config(), **options)
    assert (model.active_adapters, model.peft_config["a"].revision) == (["a"], "v1")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_other_kinds_of_adapter_are_left_to_peft(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    (stock := peft.get_peft_model(tiny_model(**ONE_LAYER), config)).save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(offloaded(**ONE_LAYER), tmp_path)
    assert relative_error(logits(model), logits(stock)) < BF16_ERROR


def arguments(folder, **settings):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    return {"output_dir": str(folder), "use_cpu": True, "bf16": False, "learning_rate": 0.02} | quiet | settings


def test_trl_takes_a_peft_config_and_trains_the_experts_through_the_kernels(tmp_path):
    data = Dataset.from_dict({"text": ["seven times seven is 49"] * 8})
    config = trl.SFTConfig(**arguments(tmp_path, max_steps=3))
    lora = lora_config(target_modules="all-linear", lora_dropout=0.05)
    trainer = trl.SFTTrainer(
        offloaded(), config, train_dataset=data, processing_class=tiny_tokenizer(), peft_config=lora
    )
    with DenseStacks(trainer.model) as stacks:
        trainer.train()
    assert stacks.count == 0
    learned = [bool(p.any()) for name, p in trainer.model.named_parameters() if ".experts." in name and "_B" in name]
    assert learned == [True] * 4


def test_dpo_does_not_take_a_merged_model_for_the_one_whose_log_probabilities_it_cached(tmp_path):
    pairs = [{"prompt": f"{n} times seven", "chosen": f" is {7 * n}", "rejected": " who knows"} for n in range(8)]
    Dataset.from_list(pairs).save_to_disk(tmp_path / "data")

    def first_reward(model):
        config = trl.DPOConfig(**arguments(tmp_path, max_steps=1, precompute_ref_log_probs=True))
        data = Dataset.load_from_disk(tmp_path / "data")
        trainer = trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=tiny_tokenizer())
        trainer.train()
        return trainer.state.log_history[0]["rewards/chosen"]

    def with_new_adapter(base):
        torch.manual_seed(0)
        return kt_kernel.get_peft_model(base, lora_config(target_modules=PROJECTIONS))

    first = with_new_adapter(offloaded())
    assert first_reward(first) == pytest.approx(0, abs=1e-4)
    assert first_reward(with_new_adapter(randomise_adapters(first).merge_and_unload())) == pytest.approx(0, abs=1e-4)
