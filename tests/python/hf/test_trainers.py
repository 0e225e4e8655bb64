"""Stock `Trainer`, `SFTTrainer` and `DPOTrainer` on offloaded experts."""

import math

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from hf_support import EXPERT_PARAMETERS, TOKENS, adapted, lora_config, offloaded, randomise_adapters, relative_error
from safetensors.torch import load_file
from tiny_models import EXPERTS, tiny_model, tiny_tokenizer, write_complete_checkpoint

import kt_kernel

TEXTS = [f"{number} times seven is {7 * number}." for number in range(10, 26)]
STEPS = 4


def make_trainer(kind, model, folder, reentrant=None, **settings):
    tokenizer = tiny_tokenizer()
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.1,
        "learning_rate": 0.01,
        "gradient_checkpointing": reentrant is not None,
        "gradient_checkpointing_kwargs": None if reentrant is None else {"use_reentrant": reentrant},
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | settings
    if kind == "plain":
        data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS)["input_ids"]]
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Trainer(model, transformers.TrainingArguments(**settings), collator, data)
    if kind == "sft":
        data = Dataset.from_dict({"text": TEXTS})
        return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=data, processing_class=tokenizer)
    data = Dataset.from_list([{"prompt": text[:14], "chosen": text[14:], "rejected": " who knows"} for text in TEXTS])
    return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=data, processing_class=tokenizer)


def train(*arguments, resume=None, **settings):
    trainer = make_trainer(*arguments, **settings)
    trainer.train(resume_from_checkpoint=resume)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [entry["loss"] for entry in steps], [entry["grad_norm"] for entry in steps]


def adapters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters() if ".default." in name}


def routed_by_place(model):
    """Each token goes to two experts, and the last expert gets none. Rounding cannot tip the choice at a near tie."""

    def choose(_router, _inputs, outputs):
        logits = outputs[0]
        chosen = (torch.arange(len(logits))[:, None].square() + torch.tensor([0, 2])) % (EXPERTS - 1)
        return logits, logits.gather(1, chosen).softmax(-1), chosen

    for layer in model.get_base_model().model.layers:
        layer.mlp.gate.register_forward_hook(choose)
    return model


@pytest.mark.parametrize("kind", ["plain", "sft", "dpo"])
def test_the_curve_follows_stock_peft_with_accumulation_clipping_and_either_checkpointing(kind, tmp_path):
    options = {"router_aux_loss_coef": 0.0}  # reentrant checkpointing drops that loss's gradient, in stock too
    # With a small epsilon, Adam would turn the rounding of a tiny gradient into a whole step.
    smooth = {"adam_epsilon": 0.01, "learning_rate": 0.2}
    stock = routed_by_place(randomise_adapters(peft.get_peft_model(tiny_model(**options), lora_config())))
    start = adapters(stock)
    expected_losses, expected_norms = train(kind, stock, tmp_path, **smooth)
    assert min(expected_norms) > 0.1  # so the clipping acts
    results = []
    for reentrant in (None, True, False):
        model = routed_by_place(adapted(model_options=options))
        losses, norms = train(kind, model, tmp_path, reentrant, **smooth)
        assert losses == pytest.approx(expected_losses, rel=0.01)
        assert norms == pytest.approx(expected_norms, rel=0.02)
        results.append(adapters(model))
    if kind == "dpo":
        assert losses[0] == pytest.approx(math.log(2), abs=1e-3)  # the reference is the policy at its start
    ours, theirs = (torch.cat([(end[n] - start[n]).flatten() for n in start]) for end in (results[0], adapters(stock)))
    assert relative_error(ours, theirs) < 0.02
    for checkpointed in results[1:]:
        torch.testing.assert_close(checkpointed, results[0], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "sft", "dpo"])
@pytest.mark.parametrize(("dtype", "reentrant"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_resumed_run_under_autocast_with_dropout_is_bit_identical(kind, dtype, reentrant, tmp_path):
    def start():
        return adapted("deepseek_v3", model_options={"dtype": dtype}, target_modules="all-linear", lora_dropout=0.1)

    settings = {"bf16": True, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = start(), randomise_adapters(start(), seed=9)
    losses, _ = train(kind, whole, tmp_path / "whole", reentrant, **settings)
    checkpoint = str(tmp_path / "whole" / "checkpoint-2")
    resumed_losses, _ = train(kind, resumed, tmp_path / "resumed", reentrant, resume=checkpoint, **settings)
    assert resumed_losses == losses
    assert {tensor.dtype for tensor in adapters(whole).values()} == {torch.float32}
    assert not any(torch.equal(tensor, adapters(whole)[name]) for name, tensor in adapters(start()).items())
    torch.testing.assert_close(adapters(resumed), adapters(whole), rtol=0, atol=0)


def test_evaluation_loader_workers_and_going_back_to_the_best_checkpoint(tmp_path):
    every_step = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "dataloader_num_workers": 1}
    trainer = make_trainer("plain", adapted(use_rslora=True, target_modules="all-linear"), tmp_path, **every_step)
    trainer.eval_dataset = trainer.train_dataset[:2]
    # The higher loss counts as better, so the best checkpoint is not the last.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    vars(trainer.args).update(best, eval_strategy="steps", eval_steps=1)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_the_report_the_optimizer_and_the_file_count_alike_and_exactly_the_routed_experts_learn(tmp_path, capsys):
    config = lora_config(target_modules=[], target_parameters=EXPERT_PARAMETERS)
    model = kt_kernel.get_peft_model(offloaded("deepseek_v3"), config)
    blocks = [layer.mlp for layer in model.get_base_model().model.layers]
    for block in blocks:
        block.gate.e_score_correction_bias[[1, 4]] = -100
    trainer = make_trainer("plain", model, tmp_path)
    trainer.train()
    trainer.save_model()

    saved = load_file(tmp_path / "adapter_model.safetensors")
    count = sum(tensor.numel() for tensor in saved.values())
    assert count == 2 * EXPERTS * 3 * (48 + 40 + 20 + 48)
    assert count == sum(p.numel() for group in trainer.optimizer.param_groups for p in group["params"])
    model.print_trainable_parameters()
    assert f"trainable params: {count:,d} " in capsys.readouterr().out
    for name, b in saved.items():
        if "lora_B" in name:
            assert b.unflatten(1, (-1, EXPERTS)).any(0).any(0).tolist() == [True, False, True, True, False, True]


def test_the_load_balancing_loss_is_stocks():
    models = offloaded(num_hidden_layers=1), tiny_model(num_hidden_layers=1)
    actual, expected = (model(input_ids=TOKENS, output_router_logits=True).aux_loss for model in models)
    assert expected > 0
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)  # the CPU decides the order of attention's sums


def test_sft_trainer_takes_stocks_steps_on_llama_4s_text_model(tmp_path):
    stock, ours = (make("llama4_text", num_hidden_layers=1) for make in (tiny_model, offloaded))
    assert stock.config.num_experts_per_tok < EXPERTS  # one layer's router has the same input in both
    stock.base_model_prefix = "model"  # without which TRL fails on it
    expected, found = (train("sft", model, tmp_path, max_steps=2, adam_epsilon=0.01) for model in (stock, ours))
    assert found[0] == pytest.approx(expected[0], rel=0.005)
    assert found[1] == pytest.approx(expected[1], rel=0.02)


@pytest.mark.slow
def test_sft_trainer_trains_llama_4_with_its_vision_tower_on_text_and_refuses_pictures(tmp_path):
    load = transformers.AutoModelForImageTextToText.from_pretrained
    base = write_complete_checkpoint(tmp_path / "base", "llama4")
    ours, text = (kt_kernel.offload_experts(model, threads=1) for model in (load(base), load(base).language_model))
    found, expected = (train("sft", model, tmp_path, max_steps=2) for model in (ours, text))
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    ours.save_pretrained(tmp_path / "saved")
    saved = load(tmp_path / "saved").state_dict()
    assert saved.keys() == ours.state_dict().keys()
    assert all(saved[name].equal(value) for name, value in ours.state_dict().items())
    with pytest.raises(ValueError, match="would ignore the pictures"):
        ours(input_ids=TOKENS, labels=TOKENS, pixel_values=torch.ones(1, 3, 4, 4), fused_lm_head=True)


def test_a_subclass_may_give_train_other_arguments(tmp_path):
    class Repeating(transformers.Trainer):
        def train(self, times):
            return [transformers.Trainer.train(self).global_step for _ in range(times)]

    plain = make_trainer("plain", adapted(), tmp_path, max_steps=1)
    assert Repeating(plain.model, plain.args, plain.data_collator, plain.train_dataset).train(2) == [1, 1]
