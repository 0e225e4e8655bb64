"""Packing and DPO, against stock models."""

import pytest
import torch
from cli_support import PAIRS, SUMS, adapter, assert_same_adapter, loss_table, losses, slow
from datasets import Dataset
from peft import PeftModel
from tiny_models import SCANNED, SPARSE, tiny_tokenizer, write_tiny_checkpoint
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

from kt_kernel.data._examples import joined
from kt_kernel.data._store import Examples
from kt_kernel.train._folder import Run
from kt_kernel.train._model import load_model
from kt_kernel.train._settings import Settings
from kt_kernel.train._trainers import Trainer, log_probs

ATTENDING = ["deepseek_v3", "gemma4_text", "glm4_moe", "granitemoe", "llama4_text", "mixtral", "olmoe", "qwen2_moe"]
MARKED = ["qwen3_next", "qwen3_5_moe_text"]
RECURRENT = ["granitemoehybrid", "lfm2_moe"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", *slow(*ATTENDING, *MARKED, *SCANNED)])
def test_packed_and_padded_batches_give_each_example_the_same_loss(tmp_path, family):
    folder = write_tiny_checkpoint(tmp_path / "model", family, **SCANNED.get(family, {}))
    run, draw = Run(tmp_path, Settings(rank=3, dtype="float32")), torch.Generator().manual_seed(0)
    examples = [torch.randint(3, 256, (length,), generator=draw).tolist() for length in (9, 150, 14, 30, 5)]
    examples = [{"input_ids": ids, "labels": ids} for ids in examples]
    with (tmp_path / "examples").open("w+b") as file:
        stored = Examples.write(examples, file)
        trainer = Trainer(run, load_model(str(folder), run, torch.device("cpu"), stored), tiny_tokenizer(), stored)
    trainer.require_packed_examples_apart()
    with torch.no_grad():
        for name, parameter in trainer.model.eval().named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1, generator=draw)
        padded = log_probs(trainer.model, trainer.batch(examples)).sum(1)
        rows = [joined(examples[:3]), joined(examples[3:])]
        packed = torch.nn.functional.pad(log_probs(trainer.model, trainer.batch(rows)), (1, 0))
    parts = [
        part.sum()
        for row, tokens in zip(rows, packed, strict=True)
        for part in tokens[: len(row["input_ids"])].split(row["seq_lengths"])
    ]
    torch.testing.assert_close(torch.stack(parts), padded, rtol=2e-4, atol=0)


@pytest.mark.parametrize("family", ["jamba", *slow(*RECURRENT)])
def test_packing_is_refused_where_a_layer_carries_state_between_examples(train, tmp_path, family):
    folder = write_tiny_checkpoint(tmp_path / "model", family)
    assert f"--packing cannot be used with {family}" in train("--model", folder, "--packing", "--batch-size", 2).cause


@pytest.mark.parametrize("family", ["qwen3_moe", *slow(*SCANNED)])
def test_a_packed_step_is_the_step_of_its_examples(train, tmp_path, family):
    folder = write_tiny_checkpoint(tmp_path / "model", family, router_aux_loss_coef=0.0, **SCANNED.get(family, {}))
    options = ("--model", folder, "--batch-size", 38, "--steps", 2, "--warmup", 0)
    assert train(*options, "--output", "padded").status == 0
    assert train(*options, "--packing", "--max-length", 64, "--output", "packed").line("packing").startswith("12 rows")
    for packed, padded in zip(loss_table("packed")[1:], loss_table("padded")[1:], strict=True):
        assert packed["tokens"] == padded["tokens"]
        for name in ("loss", "grad_norm"):
            assert float(packed[name]) == pytest.approx(float(padded[name]), rel=0.005)


@pytest.mark.parametrize("family", slow(*SPARSE))
def test_packed_rows_under_sparse_attention_have_the_loss_of_their_examples(train, tmp_path, family):
    folder = write_tiny_checkpoint(tmp_path / "model", family, router_aux_loss_coef=0.0, **SPARSE[family])
    options = ("--model", folder, "--steps", 1, "--warmup", 0)
    assert train(*options, "--batch-size", 38, "--output", "padded").status == 0
    outcome = train(*options, "--packing", "--max-length", 200, "--output", "packed")
    assert outcome.line("packing").startswith("4 rows")  # as many as a batch has by default
    packed, padded = (loss_table(name)[1] for name in ("packed", "padded"))
    assert packed["tokens"] == padded["tokens"]
    assert float(packed["loss"]) == pytest.approx(float(padded["loss"]), rel=0.002)


def test_dpo_gives_the_loss_and_the_margin_of_trls_trainer_on_a_stock_model(train_on, write, cli_checkpoint):
    options = ("--dpo", "--beta", 0.05, "--steps", 3, "--output", "run")
    outcome = train_on("--data", write(PAIRS[4:]), "--eval-data", write(PAIRS[:4], "test.jsonl"), *options)
    before, after = losses(outcome)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(cli_checkpoint), "run/adapter")
    config = DPOConfig("trl", beta=0.05, use_cpu=True, bf16=False, router_aux_loss_coef=0.0, report_to="none")
    reference, pairs = AutoModelForCausalLM.from_pretrained(cli_checkpoint), Dataset.from_list(PAIRS[:4])
    trainer = DPOTrainer(model, reference, config, None, pairs, pairs, tiny_tokenizer())
    trainer.evaluate()
    scores = trainer.state.log_history[-1]
    assert before == 0.6931
    assert after == pytest.approx(scores["eval_loss"], rel=0.01)
    margin = float(outcome.line("margin").split()[2])
    assert margin == pytest.approx(scores["eval_rewards/margins"], rel=0.02)
    assert margin > 0.2


@pytest.mark.slow
def test_a_dpo_step_is_the_same_in_one_batch_and_accumulated(train_on, write):
    options = ("--dpo", "--data", write(PAIRS), "--steps", 2, "--warmup", 0, "--eval-fraction", 0, "--skip-lora")
    for batch, count in ((4, 1), (2, 2)):
        assert train_on(*options, "--batch-size", batch, "--accumulation", count, "--output", count).status == 0
    for one, two in zip(loss_table("1"), loss_table("2"), strict=True):
        for name in ("loss", "grad_norm", "margin"):
            assert float(one[name]) == pytest.approx(float(two[name]), rel=0.02, abs=1e-6)
    assert not any(tensor.any() for name, tensor in adapter("1").items() if "experts.lora_B" in name)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["--dpo", "--packing"])
def test_each_method_resumes_to_the_same_bits(train_on, kt_moe, write, method):
    data = write(PAIRS if method == "--dpo" else SUMS)
    options = (method, "--data", data, "--max-length", 40, "--dropout", 0.1, "--schedule", "constant", "--warmup", 0)
    assert train_on(*options, "--steps", 3, "--output", "whole").status == 0
    assert train_on(*options, "--steps", 2, "--output", "parts").status == 0
    assert kt_moe("train", "--resume", "parts", "--steps", 3, "--gradient-checkpointing").status == 0
    assert_same_adapter("parts", "whole")
