"""TRL's fused head on our op, against TRL's own."""

import peft
import pytest
import torch
import trl
from datasets import Dataset
from tiny_models import EXPERTS, VOCABULARY, tiny_model, tiny_tokenizer

import kt_kernel
from kt_kernel import _core

TOKENS = torch.randint(3, 259, (2, 24), generator=torch.Generator().manual_seed(1))
LABELS = TOKENS.index_fill(1, torch.arange(15), -100).index_fill(1, torch.tensor([20]), 0)  # 0 is a true label
FIELDS = ("log_probs", "entropy", "mean_logits", "is_top1")
TEXTS = [f"{number} times seven is {7 * number}." for number in range(10, 18)]


@pytest.fixture
def scored(monkeypatch):
    """Has the number of tokens of each block that the core scores."""
    counts, score_tokens = [], _core.score_tokens

    def counting(runtime, logits, labels, *others):
        score_tokens(runtime, logits, labels, *others)
        counts.append(len(torch.from_dlpack(labels)))

    monkeypatch.setattr(_core, "score_tokens", counting)
    return counts


def model_of(dense_kernels, family="qwen3_moe", **settings):
    model = tiny_model(family, num_experts_per_tok=EXPERTS)
    vars(model.config).update(settings)
    return kt_kernel.offload_experts(model, threads=1, dense_kernels=dense_kernels)


def fused_step(model, temperature=1.0, outputs=FIELDS, bonus=0.0, **inputs):
    trl.trainer.add_fused_lm_head(model, temperature, outputs=outputs)
    result = model(input_ids=TOKENS, fused_lm_head=True, **inputs or {"labels": LABELS})
    loss = (result.log_probs * torch.arange(result.log_probs.shape[1])).sum()
    (loss + bonus * result.entropy.sum() if bonus else loss).backward()
    return {**result, "head": model.lm_head.weight.grad, "norm": model.model.norm.weight.grad}


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].float() - value.float()).norm() <= 5e-3 * value.float().norm(), name


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"logit_scale": 0.6}, {"temperature": 0.7, "outputs": FIELDS[:1]}),
        ({"logit_scale": 3.0, "final_logit_softcapping": 2.0}, {"temperature": 0.7}),
        ({}, {"shift_labels": LABELS}),
        ({}, {"bonus": 40.0}),
    ],
)
def test_only_tokens_with_a_label_are_scored_and_as_trl_scores_them(scored, settings, options):
    expected = fused_step(model_of(False, **settings), **options)
    assert not scored
    assert_close(fused_step(model_of(True, **settings), **options), expected)
    assert scored[0] == 18


def test_a_label_that_is_the_likeliest_token_counts_as_top_1():
    labels = model_of(False)(input_ids=TOKENS).logits.argmax(-1).index_fill(1, torch.tensor([3, 4]), VOCABULARY - 1)
    expected, actual = (fused_step(model_of(on), shift_labels=labels)["is_top1"] for on in (False, True))
    assert torch.equal(actual, expected) and 0 < actual.sum() < actual.numel()


def test_what_the_op_lacks_is_left_to_trl(scored):
    options = {"outputs": (*FIELDS, "log_sum_sq_probs")}
    assert_close(fused_step(model_of(True), **options), fused_step(model_of(False), **options))
    assert not scored


def test_a_batch_without_labels_has_a_loss_of_zero():
    assert not fused_step(model_of(True), labels=torch.full_like(TOKENS, -100))["norm"].any()


def logs_of(kind, dense_kernels, folder):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model = kt_kernel.get_peft_model(model_of(dense_kernels), config)
    settings = {"use_cpu": True, "bf16": False, "max_steps": 3, "per_device_train_batch_size": 4, "logging_steps": 1}
    settings |= {"learning_rate": 0.2, "adam_epsilon": 0.01, "save_strategy": "no", "report_to": []}
    answers = (lambda text: {"completion": text}) if kind == "SFT" else lambda text: {"chosen": text, "rejected": " no"}
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(str(folder), disable_tqdm=True, **settings),
        train_dataset=Dataset.from_list([{"prompt": text[:14]} | answers(text[14:]) for text in TEXTS]),
        processing_class=tiny_tokenizer(),
    )
    trainer.train()
    return trainer.state.log_history[:-1]


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_trainers_log_stocks_losses_and_metrics(scored, kind, tmp_path):
    expected = logs_of(kind, False, tmp_path)
    assert not scored and {"entropy", "mean_token_accuracy"} <= expected[0].keys()
    for ours, stocks in zip(logs_of(kind, True, tmp_path), expected, strict=True):
        assert ours == pytest.approx(stocks, rel=0.01, abs=0.005)
    assert len(scored) == (3 if kind == "SFT" else 6) and max(scored) < 4 * len(TEXTS[0])
