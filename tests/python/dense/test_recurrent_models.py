"""Whole models with KDA or Mamba-2, with an adapter on every linear layer. The reference is stock in FP32."""

import peft
import pytest
import torch
from dense_support import BATCHES, BF16, TOKENS, model_of, stages_of
from hf_support import randomise_adapters, relative_error
from tiny_models import SCANNED, tiny_config
from transformers import AutoModelForCausalLM

from kt_kernel.models.dense._modules import stock_class
from kt_kernel.train._inspection import module_rows

pytestmark = [
    pytest.mark.parametrize("family", SCANNED),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`"),
]


def adapted(family, dtype, kernels):
    model = model_of(family, dtype, kernels)
    linear = [name for name, module in model.named_modules() if stock_class(module) is torch.nn.Linear]
    config = peft.LoraConfig(r=3, target_modules=[name for name in linear if not name.endswith("out_proj")])
    return randomise_adapters(peft.get_peft_model(model, config), only=".weight")


def test_the_logits_and_each_adapters_gradient_are_stocks_with_padding_and_checkpointing(family):
    ours, stock, batch = adapted(family, torch.float32, True), adapted(family, torch.float32, None), BATCHES["padded"]
    ours.gradient_checkpointing_enable()
    outputs = [model.train()(**batch, use_cache=False) for model in (ours, stock)]
    assert relative_error(*(one.logits[batch["attention_mask"] == 1] for one in outputs)) < 0.005
    sum(one.loss for one in outputs).backward()
    for (name, found), expected in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert not found.requires_grad or relative_error(found.grad, expected.grad) < 0.02, name


@pytest.mark.slow
def test_a_step_leaves_pytorch_no_convolution_and_no_bf16_product(family):
    model = adapted(family, BF16, True)
    with torch.profiler.profile(record_shapes=True) as profile:
        assert stages_of(model, BATCHES["padded"]) >= {"scan.forward", "scan.backward", "attention.backward"}
    assert not [event for event in profile.events() if "conv" in event.name]
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm", "aten::bmm")]
    assert not [event for event in products if "c10::BFloat16" in event.input_dtypes]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_generation_gives_stocks_tokens(family, options):
    ours, stock = (adapted(family, torch.float32, kernels).eval() for kernels in (True, None))
    prompt = TOKENS[:1, :6].repeat(1, 2)
    assert torch.equal(*(model.generate(input_ids=prompt, max_new_tokens=8, **options) for model in (ours, stock)))


@pytest.mark.slow
@torch.no_grad()
def test_steps_of_generation_in_bf16_have_the_logits_of_the_whole_sequence(family):
    ours, stock = adapted(family, BF16, True).eval(), adapted(family, torch.float32, None).eval()
    options = {"min_new_tokens": 7, "max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    found = ours.generate(input_ids=TOKENS[:, :9], **options)
    expected = stock(input_ids=found.sequences[:, :-1]).logits[:, 8:]
    assert relative_error(torch.stack(found.logits, 1), expected) < 0.03


def test_inspect_shows_no_part_of_the_layer_in_pytorch(family):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **SCANNED[family]))
    homes = {name: home for name, home, *_ in module_rows(model)}
    (layer,) = (name.removesuffix(".conv1d") for name in homes if name.endswith(".conv1d"))
    assert all(home.startswith("kt-moe") for name, home in homes.items() if name.startswith(f"{layer}.")), homes
