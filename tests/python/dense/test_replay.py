"""A decoder layer's step of generation, replayed without the Python of its modules."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
from dense_support import TOKENS, model_of
from hf_support import randomise_adapters
from transformers import DynamicCache

import kt_kernel
from kt_kernel.models._recording import Recording

STEPS = 6


def adapted(family="qwen3_moe", **settings):
    config = peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear", exclude_modules=["out_proj", "o_a_proj"])
    return randomise_adapters(kt_kernel.get_peft_model(model_of(family, **settings), config)).eval()


def unreplayed():
    return mock.patch("kt_kernel.models._padding.run_layer", lambda _, forward, args, kwargs: forward(*args, **kwargs))


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each call of a recorded function."""
    calls, make = [], Recording.function

    def counted(recording):
        function = make(recording)
        return lambda *inputs: calls.append(1) or function(*inputs)

    monkeypatch.setattr(Recording, "function", counted)
    return calls


@torch.no_grad()
def decoded(model, rows=2):
    """The logits of fixed tokens, fed one at a time after a prompt."""
    cache, tokens = DynamicCache(config=model.config), TOKENS[:rows]
    mask = (torch.arange(4 + STEPS) >= torch.arange(rows)[:, None]).long()
    parts = [(0, 4), *((end - 1, end) for end in range(5, 5 + STEPS))]
    calls = ({"input_ids": tokens[:, first:end], "attention_mask": mask[:, :end]} for first, end in parts)
    return torch.cat([model(**call, cache=cache).logits for call in calls], 1)


def assert_has_stock_bits(model, rows=2):
    found = decoded(model, rows)
    with unreplayed():
        assert torch.equal(found, decoded(model, rows))
    return found


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_layer_is_replayed_from_its_fourth_step_on_with_the_same_bits(family, replays):
    model = adapted(family, sliding_window=5)
    assert_has_stock_bits(model)
    assert len(replays) == (STEPS - 3) * model.config.num_hidden_layers
    assert_has_stock_bits(model, rows=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["granitemoe", "qwen2_moe", "mixtral", "glm4_moe", "olmoe", "qwen3_next", "nemotron_h", "deepseek_v3"]
)
def test_every_kind_of_layer_keeps_its_bits_under_autocast(family):
    with torch.autocast("cpu"):
        assert_has_stock_bits(adapted(family))


def layer_of(model):
    return model.get_base_model().model.layers[0]


def _negate_data(model, part):
    for name, parameter in model.named_parameters():
        if part in name and "lora_A" in name:
            parameter.data = -parameter.data


CHANGES = {
    "an edit in place": lambda model: layer_of(model).input_layernorm.weight.data.neg_(),
    "new data for the experts": lambda model: _negate_data(model, "experts"),
    "new data for attention": lambda model: _negate_data(model, "attn"),
    "a scale": lambda model: layer_of(model).self_attn.q_proj.scale_layer(0.25),
    "an attribute": lambda model: setattr(layer_of(model).self_attn, "scaling", 3.0),
    "a flag": lambda model: setattr(layer_of(model).mlp.gate, "top_k", 1),
    "a hook": lambda model: layer_of(model).mlp.register_forward_hook(lambda _, __, output: -output),
    "a forward": lambda model: setattr(layer_of(model).mlp, "forward", torch.neg),
    "a module": lambda model: setattr(layer_of(model), "input_layernorm", torch.nn.Identity()),
    "no adapter": lambda model: model.base_model.disable_adapter_layers(),
    "a merge": lambda model: model.merge_adapter(),
}


@pytest.fixture(scope="module")
def original():
    return adapted()


@pytest.mark.parametrize(
    "change", [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(CHANGES)]
)
def test_a_replay_follows_a_change_to_its_layer(change, original):
    before = decoded(model := copy.deepcopy(original))
    CHANGES[change](model)
    assert not torch.equal(assert_has_stock_bits(model), before)


@pytest.mark.slow
def test_replays_with_and_without_the_adapter_are_both_kept(original, replays):
    model = copy.deepcopy(original)
    for _ in range(3):
        replays.clear()
        tuned = assert_has_stock_bits(model)
        with model.disable_adapter():
            assert not torch.equal(assert_has_stock_bits(model), tuned)
    assert len(replays) == 2 * STEPS * model.config.num_hidden_layers


@torch.no_grad()
def test_the_hooks_that_collect_transformers_outputs_are_part_of_a_replay(original, replays):
    backbone = copy.deepcopy(original).get_base_model().model

    def router_logits():
        cache, tokens = DynamicCache(config=backbone.config), TOKENS[:2, :STEPS].split(1, 1)
        steps = [backbone(input_ids=ids, cache=cache, output_router_logits=True) for ids in tokens]
        return torch.stack([torch.stack(step.router_logits) for step in steps])

    found = router_logits()
    assert replays
    with unreplayed():
        assert torch.equal(found, router_logits())


def test_a_thread_does_not_record_while_another_does(original, monkeypatch, replays):
    model, running, meanwhile = copy.deepcopy(original), Recording.running, []

    def after_another_thread(recording):
        meanwhile.append(None)
        if len(meanwhile) == 1:
            with ThreadPoolExecutor(1) as other:
                meanwhile[0] = other.submit(decoded, model).result()
            assert len(meanwhile) == 1
        return running(recording)

    monkeypatch.setattr(Recording, "running", after_another_thread)
    assert torch.equal(assert_has_stock_bits(model), meanwhile[0])
    assert replays


def test_another_librarys_forward_is_never_skipped(original, monkeypatch):
    """It may read anything, as this one reads a list."""
    decoded(model := copy.deepcopy(original))
    block, factors = type(layer_of(model).mlp), [1.0]
    stock = block.forward
    monkeypatch.setattr(block, "forward", lambda self, x: stock(self, x) * factors[-1])
    before = decoded(model)
    factors.append(-1.0)
    assert not torch.equal(assert_has_stock_bits(model), before)


@pytest.mark.slow
def test_a_copy_of_a_model_replays_its_own_layers(original):
    before = decoded(model := copy.deepcopy(original))
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    CHANGES["an edit in place"](model)
    assert all(torch.equal(decoded(other), before) for other in others)


@pytest.mark.slow
def test_a_replaced_parameter_is_freed_by_the_next_generation(original):
    decoded(model := copy.deepcopy(original))
    norm = layer_of(model).input_layernorm
    replaced = weakref.ref(norm.weight)
    norm.weight = torch.nn.Parameter(-norm.weight.detach(), requires_grad=False)
    decoded(model)
    gc.collect()
    assert replaced() is None


def _under_autocast(x, *_):
    with torch.autocast("cpu"):
        return x + x


@pytest.mark.parametrize(
    ("step", "is_whole"),
    [
        (lambda x, mask, cache: (x.view(x.shape[0], -1) * 2).softmax(-1), True),
        (lambda x, mask, cache: cache.update(x, x, 0), True),
        (lambda x, mask, cache: x * x.sum().item(), False),
        (lambda x, mask, cache: x if x.sum() else -x, False),
        (lambda x, mask, cache: x[x.bool()], False),
        (lambda x, mask, cache: torch.empty_like(x), False),
        (lambda x, mask, cache: x * mask.shape[-1], False),
        (lambda x, mask, cache: x * cache.get_seq_length(), False),
        (lambda x, mask, cache: x * len(cache), False),
        (lambda x, mask, cache: x * cache.update(x, x, 0)[0].shape[2], False),
        (_under_autocast, False),
    ],
)
def test_python_that_reads_what_changes_between_steps_is_not_recorded(step, is_whole):
    x, mask, cache = torch.ones(1, 1, 1, 2), torch.ones(1, 1, 1, 3), DynamicCache()
    with (recording := Recording([x, mask, cache], [mask])).running():
        step(x, mask, recording.watched(cache))
    assert recording.is_whole == is_whole


def test_a_tensor_that_came_about_unseen_is_not_taken_for_a_constant():
    def record(term):
        with (recording := Recording([x := torch.ones(2)], [])).running():
            result = x + term
        recording.finish(result)
        return recording

    term = torch.ones(2)
    assert record(term).repeats(record(term))
    assert not record(term).repeats(record(term.clone()))
    assert not record(1).repeats(record(2))
