"""A full fine-tuning script in which only the loading line has changed. Stock transformers is the reference."""

import copy
import pickle
from functools import partial

import pytest
import torch
import transformers
from hf_support import TOKENS, adapted, gradients, relative_error
from tiny_models import EXPERTS, write_tiny_checkpoint

import kt_kernel
from kt_kernel import _core
from kt_kernel.models._experts import has_trained_experts

DATA = [{"input_ids": ids, "labels": ids} for ids in TOKENS.view(8, -1)]
load_stock = partial(transformers.AutoModelForCausalLM.from_pretrained, experts_implementation="eager")
load = partial(kt_kernel.from_pretrained, threads=1)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Each token goes to all the experts, so each of their weights has a gradient."""
    folder = tmp_path_factory.mktemp("checkpoint")
    return write_tiny_checkpoint(folder, dtype=torch.bfloat16, num_experts_per_tok=EXPERTS)


def experts_of(model):
    return torch.cat([(one + 0).flatten() for name, one in model.state_dict().items() if ".experts." in name]).float()


def freeze(model, part=".experts."):
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.requires_grad = False
    return model


def trainer_of(model, folder, **settings):
    settings = {"max_steps": 2, "save_strategy": "no", "disable_tqdm": True, "report_to": []} | settings
    return transformers.Trainer(model, transformers.TrainingArguments(folder, use_cpu=True, **settings), None, DATA)


def by_trainer(model, folder):
    trainer_of(model, folder, learning_rate=0.01, adam_epsilon=0.01).train()


def by_optimizer(model, _, chosen=lambda model: model.parameters()):
    """The model stays in eval mode, as it loads."""
    optimizer = torch.optim.SGD(chosen(model), lr=0.1)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()


def by_groups(model, folder):
    by_optimizer(model, folder, lambda _: [{"params": (one for one in model.parameters() if one.requires_grad)}])


def by_hand(model, _, is_training=True):
    model.train(is_training)(input_ids=TOKENS, labels=TOKENS).loss.backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data -= 0.1 * parameter.grad


@pytest.mark.parametrize("script", [by_trainer, by_optimizer, by_groups, by_hand])
def test_the_experts_take_stocks_steps(script, checkpoint, tmp_path):
    ours, stock = load(checkpoint).float(), load_stock(checkpoint).float()
    start = experts_of(stock)
    for model in (ours, stock):
        script(model, tmp_path)
    assert relative_error(experts_of(ours) - start, experts_of(stock) - start) < 0.03


@pytest.mark.parametrize("script", [by_trainer, by_optimizer, by_hand])
@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_frozen_experts_stay_packed_while_the_rest_trains(weights, script, checkpoint, tmp_path):
    model = freeze(load(checkpoint, weights=weights, dtype=torch.float32))
    start, head = experts_of(model), model.lm_head.weight.detach().clone()
    script(model, tmp_path)
    assert not has_trained_experts(model)
    assert experts_of(model).equal(start)
    assert not model.lm_head.weight.equal(head)


@pytest.mark.parametrize("part", ["layers.0.", "down_proj"])
def test_a_freeze_of_some_stacks_leaves_the_gradients_that_stock_has(part, checkpoint):
    ours, stock = (gradients(freeze(make(checkpoint, dtype=torch.float32), part)) for make in (load, load_stock))
    assert ours.keys() == stock.keys()


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), lambda model: model.to(torch.float32)],
    ids=["copy", "pickle", "cast"],
)
def test_copies_and_casts_keep_each_flag_and_unpack_nothing(change, checkpoint):
    model = change(freeze(load(checkpoint), "layers.0."))
    assert all(one.requires_grad != ("layers.0." in name) for name, one in model.named_parameters())
    assert not has_trained_experts(model)


def test_experts_that_were_frozen_before_the_offload_stay_so(checkpoint):
    model = kt_kernel.offload_experts(freeze(load_stock(checkpoint), "layers.0."), threads=1)
    assert [name for name in gradients(model) if "experts.down" in name] == ["model.layers.1.mlp.experts.down_proj"]


def test_inference_and_lora_unpack_nothing(checkpoint):
    model, with_lora = load(checkpoint), adapted()
    model(input_ids=TOKENS)
    model.train().generate(TOKENS, max_new_tokens=2)
    by_optimizer(with_lora.train(), None)
    assert not has_trained_experts(model)
    assert not has_trained_experts(with_lora)


@pytest.mark.parametrize("script", [by_trainer, by_optimizer])
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"weights": "int4"}, "int4"), ({"gpu_experts": 1}, "gpu_experts"), ({"dtype": torch.float64}, "float64")],
)
def test_experts_that_cannot_be_trained_are_an_error_before_the_first_step(
    options, cause, script, checkpoint, tmp_path
):
    model = load(checkpoint, **options)
    with pytest.raises((ValueError, TypeError), match=rf"{cause}.*requires_grad_\(False\)"):
        script(model, tmp_path)
    assert model.lm_head.weight.grad is None


def test_too_little_memory_is_an_error_that_unpacks_no_layer(checkpoint, tmp_path, monkeypatch):
    model = load(checkpoint, dtype=torch.float32)
    enough_for_the_weights = experts_of(model).nbytes
    monkeypatch.setattr(_core, "available_memory", lambda: enough_for_the_weights)
    with pytest.raises(MemoryError, match="training the experts' own weights needs"):
        by_trainer(model, tmp_path)
    assert not has_trained_experts(model)


def test_small_steps_of_bf16_experts_add_up_under_trainers_default_optimizer(checkpoint, tmp_path):
    ours, stock = load(checkpoint).requires_grad_(), load_stock(checkpoint, dtype=torch.float32)
    start = experts_of(stock)
    for model in (ours, stock):
        trainer_of(model, tmp_path, learning_rate=1e-5, lr_scheduler_type="constant", max_steps=12).train()
    found, expected = experts_of(ours) - start, experts_of(stock) - start
    assert found @ expected / (expected @ expected) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "prepare", "kind"),
    [
        ({}, lambda model: model, kt_kernel.AdamW),
        ({}, lambda model: kt_kernel.train_experts(model.float(), {0: [1]}), kt_kernel.AdamW),
        ({}, lambda model: model.float(), torch.optim.AdamW),
        ({}, freeze, torch.optim.AdamW),
        ({"optim": "adamw_torch"}, lambda model: model, torch.optim.AdamW),
        ({"optim": "sgd"}, lambda model: model, torch.optim.SGD),
    ],
)
def test_only_the_default_optimizer_of_bf16_experts_is_replaced(settings, prepare, kind, checkpoint, tmp_path):
    numbers = {"learning_rate": 0.5, "adam_beta1": 0.7, "adam_beta2": 0.8, "adam_epsilon": 0.1, "weight_decay": 0.2}
    trainer = trainer_of(prepare(load(checkpoint)), tmp_path, **settings, **numbers)
    optimizer = trainer.create_optimizer()
    assert type(optimizer) is kind
    assert type(trainer).get_optimizer_cls_and_kwargs(trainer.args, trainer.model)[0] is kind  # as ms-swift asks
    if kind is not torch.optim.SGD:
        found = [optimizer.param_groups[0][name] for name in ("lr", "betas", "eps", "weight_decay")]
        assert found == [0.5, (0.7, 0.8), 0.1, 0.2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "began"),
    [(lambda model: model, {}), (lambda model: model, {"optim": "adamw_torch"}), (freeze, {})],
    ids=["default", "pytorch", "frozen"],
)
def test_a_run_resumes_as_it_began_and_without_progress_bars(prepare, began, checkpoint, tmp_path, capsys):
    settings = {"max_steps": 3, "learning_rate": 0.01}
    trainer_of(
        whole := prepare(load(checkpoint)), tmp_path, save_strategy="steps", save_steps=2, **settings, **began
    ).train()
    capsys.readouterr()
    trainer_of(resumed := load(checkpoint), tmp_path, **settings).train(str(tmp_path / "checkpoint-2"))
    assert "\r" not in capsys.readouterr().err
    assert has_trained_experts(resumed) == has_trained_experts(whole)
    assert relative_error(experts_of(resumed), experts_of(whole)) < 1e-3
    assert relative_error(resumed.lm_head.weight, whole.lm_head.weight) < 1e-3
