"""`keep_experts`: gradient checkpointing computes the experts once, and changes nothing else."""

import copy
import gc

import pytest
import torch
from hf_support import TOKENS, lora_config, randomise_adapters
from tiny_models import LAYERS, tiny_model, write_tiny_checkpoint

import kt_kernel
from kt_kernel import _core
from kt_kernel.ops import _step

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # transformers 5.6 has no other name
either_kind = pytest.mark.parametrize("reentrant", [False, True])
LONG = TOKENS.repeat(4, 6)  # Its tensors are large enough to be counted as recycled memory.


def checkpointed(
    keeps, reentrant=False, family="qwen3_moe", adapts=True, dropout=0.2, checkpoint_options=(), **options
):
    model = kt_kernel.offload_experts(tiny_model(family), threads=1, keep_experts=keeps, **options)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant, **dict(checkpoint_options)})
        model.enable_input_require_grads()
    if not adapts:
        return model.train()
    return randomise_adapters(kt_kernel.get_peft_model(model, lora_config(lora_dropout=dropout))).train()


def loss_of(model, tokens=TOKENS):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@pytest.fixture
def forwards(monkeypatch):
    """Has an item for each time that the core ran a layer's forward."""
    calls, forward = [], _step.forward
    monkeypatch.setattr(_step, "forward", lambda *arguments: calls.append(None) or forward(*arguments))
    return calls


def compare(forwards, work, **options):
    """Requires the same bits with the option and without, and gives the forwards that each took."""
    results, counts = [], []
    for keeps in (True, False):
        model = checkpointed(keeps, **options)
        forwards.clear()
        torch.manual_seed(0)
        work(model)
        results.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
        counts.append(len(forwards) / LAYERS)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert all(grad.any() for grad in results[0].values())
    return counts


@either_kind
@pytest.mark.parametrize("options", [{}, {"family": "qwen2_moe"}, {"family": "llama4_text"}, {"gpu_experts": 2}])
def test_the_experts_run_once_for_the_same_gradients_with_dropout(forwards, reentrant, options):
    loss_of(checkpointed(False, **options))  # The first use of a device in a process runs a trial.
    assert compare(forwards, lambda model: loss_of(model).backward(), reentrant=reentrant, **options) == [1, 2]


def test_without_checkpointing_nothing_changes(forwards):
    assert compare(forwards, lambda model: loss_of(model).backward(), reentrant=None) == [1, 1]


@either_kind
def test_several_forwards_wait_for_their_backward_with_a_reference_between(forwards, reentrant):
    def work(model):
        first, same, other = loss_of(model), loss_of(model), loss_of(model, TOKENS.flip(1))
        with torch.no_grad(), model.disable_adapter():
            reference = loss_of(model)
        (first * reference + 2 * other).backward()
        same.backward()

    assert compare(forwards, work, reentrant=reentrant, dropout=0.0) == [4, 7]


def test_a_second_backward_computes_the_experts_again(forwards):
    def work(model):
        (loss := loss_of(model)).backward(retain_graph=True)
        loss.backward()

    assert compare(forwards, work) == [2, 3]


def test_a_repeat_that_draws_another_mask_is_computed(forwards):
    options = {"reentrant": True, "checkpoint_options": {"preserve_rng_state": False}}
    assert compare(forwards, lambda model: loss_of(model).backward(), **options) == [2, 2]


@either_kind
def test_the_experts_own_weights_get_the_same_gradients(forwards, reentrant):
    def work(model):
        kt_kernel.train_experts(model)
        loss_of(model).backward()

    assert compare(forwards, work, reentrant=reentrant, adapts=False) == [1, 2]


def test_from_pretrained_takes_the_option(forwards, tmp_path):
    model = kt_kernel.from_pretrained(write_tiny_checkpoint(tmp_path), threads=1, keep_experts=True)
    model.gradient_checkpointing_enable()
    loss_of(model.train()).backward()
    assert len(forwards) == LAYERS


def test_a_copy_of_the_model_keeps_them_too(forwards):
    loss_of(copy.deepcopy(checkpointed(True))).backward()
    assert len(forwards) == LAYERS


@pytest.fixture
def held_bytes():
    """Since the test began. The collector is off, so that a cycle would show."""
    gc.collect()
    gc.disable()
    start = _core.recycled_memory()["live"]
    yield lambda: _core.recycled_memory()["live"] - start
    gc.enable()


@pytest.mark.parametrize("reentrant", [False, True, None])
def test_nothing_outlives_a_backward_or_a_graph_that_is_dropped(reentrant, held_bytes):
    model, plain = checkpointed(True, reentrant), checkpointed(False, reentrant)
    loss = loss_of(plain, LONG)
    without = held_bytes()
    loss.backward()
    del loss
    idle = held_bytes()

    loss = loss_of(model, LONG)
    assert held_bytes() - idle > without
    del loss
    assert held_bytes() == idle
    with torch.no_grad():
        loss_of(model, LONG)
    assert held_bytes() == idle
    (loss := loss_of(model, LONG)).backward()
    assert loss.grad_fn is not None and held_bytes() == 2 * idle  # each model's gradients


def test_a_forward_that_fails_keeps_nothing_and_the_next_step_works(forwards, held_bytes):
    model = checkpointed(True)
    with model.get_decoder().norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        loss_of(model, LONG)
    gc.collect()
    assert held_bytes() == 0
    forwards.clear()
    loss_of(model).backward()
    assert len(forwards) == LAYERS
