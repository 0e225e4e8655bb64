"""What "all-linear" takes: the linear layers of the language model whose adapters act and learn."""

import peft
import pytest
import torch
from hf_support import TOKENS, assert_same_logits, edit_json, gradients, logits, lora_config, randomise_adapters
from test_families import END_TO_END, FAMILIES, model_type, quick_only
from tiny_models import write_complete_checkpoint, write_tiny_checkpoint
from torch import nn
from transformers import AutoModelForImageTextToText

import kt_kernel

WITH_INDEXERS_OR_MAMBA = ["deepseek_v32", "glm_moe_dsa", "granitemoehybrid", "jamba", "kolibri1_1", "longcat_flash"]
WITH_TOWERS = ["mistral_large4", "qwen3_omni_moe"]


def adapted_on(checkpoint, **settings):
    config = lora_config(**{"target_modules": "all-linear"} | settings)
    return randomise_adapters(kt_kernel.get_peft_model(kt_kernel.from_pretrained(checkpoint, threads=1), config))


@pytest.mark.parametrize(
    "family",
    quick_only(
        ["deepseek_v4", "gemma4", "jamba", "nemotron_h"],
        [*END_TO_END, *(family for family in WITH_INDEXERS_OR_MAMBA + WITH_TOWERS if family in FAMILIES)],
    ),
)
def test_every_adapter_gets_a_gradient_from_text_and_no_layer_that_could_is_missed(family, tmp_path):
    if family in END_TO_END or family == "granitemoehybrid":
        write_complete_checkpoint(tmp_path, family)
    else:
        write_tiny_checkpoint(tmp_path, model_type(family))
    plain = kt_kernel.from_pretrained(tmp_path, threads=1, dense_kernels=False)
    linear = {name: module for name, module in plain.named_modules() if type(module) is nn.Linear}
    learning = set()
    for name, module in linear.items():
        module.weight.requires_grad_()
        module.register_forward_hook(lambda *_, name=name: learning.add(name))
    plain(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    learning = {name for name in learning if linear[name].weight.grad is not None and "lm_head" not in name}

    model = adapted_on(tmp_path)
    found = gradients(model)
    assert [name for name, one in model.named_parameters() if one.requires_grad and name not in found] == []
    assert all(gradient.any() for gradient in found.values())
    taken = set(model.base_model.targeted_module_names)
    assert taken <= learning
    # Mamba's GPU kernel would ignore the first, and the second chooses the experts.
    assert all(name.endswith(("mixer.out_proj", "mamba.out_proj", "router.proj")) for name in learning - taken)


def test_a_vision_tower_can_be_named_and_an_adapter_that_has_it_loads_and_merges(tmp_path):
    base = write_complete_checkpoint(tmp_path / "base", "gemma4")
    assert not any("vision" in name for name in adapted_on(base).base_model.targeted_module_names)
    model = adapted_on(base, target_modules=r".*(language_model.*_proj|vision_tower.*\.linear)")
    model.save_pretrained(tmp_path / "adapter")
    again = kt_kernel.load_adapter(kt_kernel.from_pretrained(base, threads=1), tmp_path / "adapter")
    expected = peft.get_peft_model_state_dict(model)
    assert any("vision_tower" in name for name in expected)
    torch.testing.assert_close(peft.get_peft_model_state_dict(again), expected, rtol=0, atol=0)

    kt_kernel.merge_checkpoint(tmp_path / "adapter", tmp_path / "merged")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged", experts_implementation="eager")
    assert_same_logits(logits(merged), logits(model))
    tower = model.merge_and_unload().model.vision_tower
    torch.testing.assert_close(merged.model.vision_tower.state_dict(), tower.state_dict())


def test_a_saved_adapter_that_says_all_linear_keeps_its_vision_tower(tmp_path):
    base = write_complete_checkpoint(tmp_path / "base", "gemma4")
    stock = AutoModelForImageTextToText.from_pretrained(base, experts_implementation="eager")
    stock = randomise_adapters(peft.get_peft_model(stock, peft.LoraConfig(r=2, target_modules="all-linear")))
    stock.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", target_modules="all-linear")
    ours = kt_kernel.load_adapter(kt_kernel.from_pretrained(base, threads=1), tmp_path / "adapter")
    expected = peft.get_peft_model_state_dict(stock)
    assert any("vision_tower" in name for name in expected)
    torch.testing.assert_close(peft.get_peft_model_state_dict(ours), expected, rtol=0, atol=0)
