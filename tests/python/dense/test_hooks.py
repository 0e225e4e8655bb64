"""Hooks see what they see in stock, also on what we fuse, and no call changes the model."""

import threading

import pytest
import torch
from dense_support import BATCHES, TOKENS, adapted, model_of
from hf_support import relative_error
from torch.nn.modules import module as every_module
from torch.utils.hooks import RemovableHandle

import kt_kernel

LABELS = BATCHES["padded"]["labels"]
KINDS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]
HEADS = {"qwen3_moe": {}, "granitemoe": {"logits_scaling": 0.5}, "gemma4_text": {"final_logit_softcapping": 2.0}}
QUERY = "model.model.layers.1.self_attn.q_proj"
PARTS = [f"{QUERY}.{part}" for part in ("lora_A.default", "lora_B.default", "lora_dropout.default", "base_layer")]
PARTS += [QUERY, "model.lm_head", "model.model.norm", "model.model.layers.0.linear_attn.norm"]

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:For backward hooks to be called")


def both(family, **options):
    """Ours, and the same with PyTorch's dense layers."""
    return [adapted(model_of(family, kernels=kernels, **options)) for kernels in (True, False)]


def loss_of(model):
    return model(TOKENS, labels=LABELS, use_cache=False).loss


def gradients(model):
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.requires_grad])


@pytest.fixture(scope="module")
def hybrids():
    return both("qwen3_5_moe_text")


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_module_hook_gets_stocks_values(hybrids, kind, is_global, monkeypatch):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # PyTorch never sets it back
    seen = [{}, {}]
    for model, values in zip(hybrids, seen, strict=True):
        names = {model.base_model.get_submodule(name): name for name in PARTS}

        def note(module, *given, names=names, values=values):
            if module in names:
                last = given[-1][0] if isinstance(given[-1], tuple) else given[-1]
                values.setdefault(names[module], []).append(last.detach().clone())

        # One at a time, since a hook on one part of a layer would bring out the others.
        for owner in [None] if is_global else names:
            name = f"register_module_{kind}" if is_global else f"register_{kind}"
            with getattr(owner or every_module, name)(note):
                loss_of(model).backward()
    ours, stock = seen
    assert ours.keys() == stock.keys() == set(PARTS)
    for name in PARTS:
        assert len(ours[name]) == len(stock[name]) == 1
        assert relative_error(ours[name][0], stock[name][0]) < 0.08, name


def by_hook(output):
    seen = []
    output.logits.register_hook(seen.append)
    output.loss.backward()
    (gradient,) = seen
    return gradient


def retained(output):
    output.logits.retain_grad()
    output.loss.backward()
    return output.logits.grad


def asked(output):
    return torch.autograd.grad(output.loss, output.logits)[0]


def with_another_term(output):
    output.logits.retain_grad()
    (3 * output.loss + output.logits.float().square().mean()).backward()
    return output.logits.grad


@pytest.mark.parametrize("watch", [by_hook, retained, asked, with_another_term])
@pytest.mark.parametrize("family", HEADS)
def test_the_logits_have_stocks_gradient(family, watch):
    ours, stock = models = both(family, dtype=torch.float32, **HEADS[family])
    found, expected = (watch(model(TOKENS, labels=LABELS, num_items_in_batch=7)) for model in models)
    assert (type(found), found.dtype) == (torch.Tensor, expected.dtype)
    assert relative_error(found, expected) < 0.005
    if watch is not asked:
        assert relative_error(gradients(ours), gradients(stock)) < 0.01


@pytest.mark.parametrize("factor", [0, -2])
def test_what_a_hook_on_the_logits_returns_is_what_flows_on(factor):
    plain, hooked = (adapted(model_of("qwen3_moe")) for _ in range(2))
    loss_of(plain).backward()
    output = hooked(TOKENS, labels=LABELS)
    output.logits.register_hook(lambda gradient: factor * gradient)
    output.loss.backward()
    assert (gradients(hooked) - factor * gradients(plain)).norm() <= 0.02 * abs(factor) * gradients(plain).norm()


def test_unwatched_logits_are_not_computed_in_backward():
    output = adapted(model_of("gemma4_text", **HEADS["gemma4_text"]))(TOKENS, labels=LABELS)
    with torch.profiler.profile(record_shapes=True) as profile:
        output.loss.backward()
    assert list(output.logits.shape) not in [shape for event in profile.events() for shape in event.input_shapes]


def test_a_call_registers_no_hook_that_an_interrupt_or_another_thread_could_find(hybrids):
    loss_of(hybrids[0]).backward()
    before = RemovableHandle.next_id
    loss_of(hybrids[0]).backward()
    assert RemovableHandle.next_id == before


def test_threads_that_share_a_model_get_the_result_of_one(hybrids):
    def run():
        with torch.no_grad():
            losses.extend(float(loss_of(hybrids[0])) for _ in range(3))

    losses, threads = [], [threading.Thread(target=run) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert losses == [float(loss_of(hybrids[0]).detach())] * 9


def test_after_ctrl_c_in_a_forward_the_experts_are_still_computed_once():
    def flops():
        with kt_kernel.profile() as profile:
            loss_of(model).backward()
        return profile.flops

    def interrupt(*_):
        raise KeyboardInterrupt

    model = adapted(kt_kernel.offload_experts(model_of("qwen3_moe", kernels=None), threads=1, keep_experts=True))
    model.train().activation_checkpointing_enable()
    before = flops()
    with model.get_submodule(f"base_model.{QUERY}").register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        loss_of(model)
    assert flops() == before
