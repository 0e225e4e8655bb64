"""Training the experts' own weights in a transformers model."""

import copy
import pickle
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hf_support import (
    TOKENS,
    adapted,
    assert_other_logits,
    assert_same_logits,
    gradients,
    logits,
    offloaded,
    relative_error,
    run_python,
)
from tiny_models import EXPERTS, tiny_model, write_tiny_checkpoint

import kt_kernel
from kt_kernel import _core
from kt_kernel.checkpoint._open import open_local
from kt_kernel.models._experts import offloaded_modules

FIRST, SECOND = (f"model.layers.{layer}.mlp.experts" for layer in range(2))
CHOICE = {0: [4, 1], 1: None}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"), dtype=torch.bfloat16)


def load(checkpoint, **options):
    return kt_kernel.from_pretrained(checkpoint, threads=1, **options)


def values(model):
    return {name: tensor.detach() + 0 for name, tensor in model.state_dict().items()}


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def step(model, make=torch.optim.SGD, lr=0.5):
    optimizer = make([parameter for parameter in model.parameters() if parameter.requires_grad], lr=lr)
    gradients(model)
    optimizer.step()
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "nemotron_h"])
def test_requires_grad_gives_stocks_gradients_and_a_checkpoint_that_stock_loads(family, tmp_path):
    model, stock = offloaded(family), tiny_model(family)
    before = list(model.parameters())
    ours, theirs = gradients(model.requires_grad_()), gradients(stock)
    assert all(
        type(new) is torch.nn.Parameter and new is old for new, old in zip(model.parameters(), before, strict=True)
    )
    assert sum(experts.packed.nbytes for experts in offloaded_modules(model).values()) < 10_000
    assert ours.keys() == theirs.keys()
    first = next(iter(offloaded_modules(model)))  # rounding can tip a later router's near tie
    assert max(relative_error(ours[name], theirs[name]) for name in ours if name.startswith(first)) < 0.03

    step(model, lambda *given, lr: torch.optim.AdamW(*given, lr, fused=True), 0.02).save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    assert open_local(tmp_path / "ours").tensors.keys() == open_local(tmp_path / "stock").tensors.keys()
    assert_same_values(values(type(stock).from_pretrained(tmp_path / "ours")), values(model))
    assert_other_logits(logits(model), logits(stock))


def test_one_stack_can_be_trained_and_frozen_again():
    model = offloaded().requires_grad_(False)
    start, down = values(model), model.get_parameter(f"{FIRST}.down_proj")
    down.requires_grad = True
    assert [name for name, value in values(step(model)).items() if not value.equal(start[name])] == [
        f"{FIRST}.down_proj"
    ]
    model.load_state_dict(start)
    down.requires_grad = False
    assert not model(input_ids=TOKENS).logits.requires_grad
    assert_same_logits(logits(model), logits(tiny_model()))


@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_chosen_experts_start_from_the_checkpoint_and_the_rest_stay_frozen(weights, checkpoint, tmp_path):
    model = load(checkpoint, weights=weights, dtype=torch.float32).requires_grad_(False)
    name, exact, frozen = f"{FIRST}.gate_up_proj", values(tiny_model()), values(model)
    start = values(kt_kernel.train_experts(model, CHOICE))
    assert start.keys() == exact.keys()
    assert start[name][[1, 4]].equal(exact[name][[1, 4]])
    assert start[f"{SECOND}.down_proj"].equal(exact[f"{SECOND}.down_proj"])
    assert start[name][0].equal(frozen[name][0])

    (stock := tiny_model()).load_state_dict(start)
    assert relative_error(gradients(model)[f"{FIRST}.trained_gate_up_proj"], gradients(stock)[name][[1, 4]]) < 0.03
    end = values(step(model, kt_kernel.AdamW, 0.02))
    assert (end[name] != start[name]).flatten(1).any(1).nonzero().flatten().tolist() == [1, 4]
    model.save_pretrained(tmp_path)
    assert_same_values(values(type(stock).from_pretrained(tmp_path)), end)
    model.load_state_dict(start)
    assert_same_values(values(model), start)
    assert model.get_submodule(FIRST).packed.weight_format.name == weights


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_apart_from_its_original(duplicate):
    model = kt_kernel.train_experts(offloaded("gpt_oss"), CHOICE)
    start, twin = values(model), step(duplicate(model))
    assert_same_values(values(model), start)
    assert_same_values(values(twin), values(step(model)))
    assert not values(twin)[f"{FIRST}.down_proj"].equal(start[f"{FIRST}.down_proj"])


def test_trained_experts_stay_on_the_host_and_take_assigned_values():
    model, other = kt_kernel.train_experts(offloaded("gpt_oss"), CHOICE), tiny_model("gpt_oss", seed=1)
    model.load_state_dict(other.state_dict(), assign=True)
    assert_same_logits(logits(model), logits(other))
    on_host = {name.rpartition(".")[2] for name, value in model.to("meta").named_parameters() if value.is_cpu}
    assert on_host == {
        prefix + name for prefix in ("", "trained_") for name in model.get_submodule(FIRST).layout.shapes
    }


def test_an_adapter_merges_into_trained_experts():
    model = kt_kernel.train_experts(adapted(), CHOICE, dtype=torch.float32)
    expected = logits(model)
    model.merge_adapter()
    model.unmerge_adapter()
    assert_same_logits(logits(model), expected)
    assert_same_logits(logits(model.merge_and_unload()), expected)


@pytest.mark.slow
def test_a_compiled_model_trains_its_experts():
    model = kt_kernel.train_experts(offloaded(), CHOICE)
    block, x = model.model.layers[0].mlp, torch.randn(1, 9, model.config.hidden_size)
    eager, compiled = (
        torch.autograd.grad(run(x).sum(), block.experts.trained_down_proj)[0]
        for run in (block, torch.compile(block, backend="eager"))
    )
    assert compiled.equal(eager)


@pytest.mark.parametrize(("by", "share"), [("tokens", 0.5), ("gate", 0.2), ("tokens", 1)])
def test_the_helper_takes_the_fewest_experts_that_reach_the_share(by, share):
    stock, use = tiny_model(), [0.0] * EXPERTS
    mask = torch.arange(TOKENS.shape[1]).expand_as(TOKENS) < 9

    def count(_, inputs):
        for ids, weights in zip(*(part[mask.flatten()].tolist() for part in inputs[1:]), strict=True):
            for expert, weight in zip(ids, weights, strict=True):
                use[expert] += weight if by == "gate" else 1

    stock.get_submodule(FIRST).register_forward_pre_hook(count)
    stock(input_ids=TOKENS)
    expected = []
    for expert in sorted(range(EXPERTS), key=lambda expert: -use[expert]):
        expected += [expert] * (sum(use[taken] for taken in expected) < share * sum(use))
    model = adapted(target_modules=["o_proj"], init_lora_weights=True).train()
    with model.disable_adapter():
        chosen = kt_kernel.choose_experts(model, [{"input_ids": TOKENS, "attention_mask": mask.long()}], share, by)
    assert chosen[FIRST] == expected
    assert model.training
    kt_kernel.train_experts(model, chosen)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda model: kt_kernel.train_experts(model, [2]), "layer 2 has no routed experts"),
        (lambda model: kt_kernel.train_experts(model, {0: [0], 1: [6]}), "no expert 6"),
        (lambda model: kt_kernel.train_experts(model, {0: [-1]}), "no expert -1"),
        (lambda model: kt_kernel.train_experts(model, {0: []}), "no expert is chosen"),
        (lambda model: kt_kernel.train_experts(model, 0), "a list of layers"),
        (lambda model: kt_kernel.train_experts(model, dtype=torch.float16), "bfloat16 or float32"),
        (lambda model: kt_kernel.choose_experts(model, []), "batches is empty"),
        (lambda model: kt_kernel.choose_experts(model, [TOKENS], 20), "at most 1"),
    ],
)
def test_a_bad_choice_is_named_and_changes_nothing(misuse, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        misuse(model := offloaded())
    assert not any(experts.stacks.trained for experts in offloaded_modules(model).values())


def test_what_cannot_be_trained_is_refused(checkpoint, monkeypatch):
    with pytest.raises(ValueError, match="int8, and quantised weights cannot be trained"):
        load(checkpoint, weights="int8").requires_grad_()
    with pytest.raises(ValueError, match="no unquantised checkpoint"):
        kt_kernel.train_experts(kt_kernel.offload_experts(tiny_model(), "int8"))
    with pytest.raises(ValueError, match="gpu_experts"):
        kt_kernel.train_experts(load(checkpoint, gpu_experts=1))
    model = kt_kernel.train_experts(offloaded(), {0: [1]})
    with pytest.raises(ValueError, match=r"\[1\] already"):
        kt_kernel.train_experts(model, {0: [2]})
    with pytest.raises(ValueError, match="the switch is trained_gate_up_proj"):
        model.requires_grad_()
    monkeypatch.setattr(_core, "available_memory", lambda: 1000)
    with pytest.raises(MemoryError, match=r"needs 1.15e-05 GB .* 1e-06 GB is available"):
        kt_kernel.train_experts(model, {1: [0, 1]})


def beside_lora(checkpoint):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", exclude_modules=["experts"], modules_to_save=["lm_head"])
    return kt_kernel.train_experts(peft.get_peft_model(load(checkpoint), config))


WAYS = {
    "everything": lambda checkpoint: load(checkpoint).requires_grad_(),
    "float32": lambda checkpoint: load(checkpoint, dtype=torch.float32).requires_grad_(),
    "chosen": lambda checkpoint: kt_kernel.train_experts(
        load(checkpoint, weights="int4").requires_grad_(False), CHOICE
    ),
    "beside_lora": beside_lora,
}


def train(model, folder, resume=None, optimizer=None, **options):
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "disable_tqdm": True} | options
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **options)
    data = [{"input_ids": ids, "labels": ids} for ids in TOKENS.view(8, -1)]
    lean = kt_kernel.AdamW, {"lr": 0.01, "threads": 1} | (optimizer or {})
    transformers.Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=lean).train(resume)
    return model


@pytest.mark.parametrize("way", WAYS)
def test_stock_trainer_resumes_on_the_same_bits_from_a_checkpoint_that_stock_loads(way, checkpoint, tmp_path):
    whole = train(WAYS[way](checkpoint), tmp_path / "whole", gradient_accumulation_steps=2)
    resume = str(tmp_path / "whole" / "checkpoint-2")
    assert_same_values(
        values(train(WAYS[way](checkpoint), tmp_path, resume, gradient_accumulation_steps=2)), values(whole)
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4", dtype=torch.float32)
    assert_same_logits(logits(stock), logits(whole.float()))
    assert_other_logits(logits(stock), logits(tiny_model()))
    if way == "beside_lora":
        assert_same_logits(logits(peft.AutoPeftModel.from_pretrained(tmp_path / "checkpoint-4").float()), logits(stock))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_updates_in_backward_on_the_same_bits_with_checkpointing(reentrant, checkpoint, tmp_path):
    options = {"max_grad_norm": 0, "save_strategy": "no"}
    usual = train(WAYS["everything"](checkpoint), tmp_path, **options)
    options |= {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    lean = train(WAYS["everything"](checkpoint), tmp_path, optimizer={"in_backward": True}, **options)
    assert_same_values(values(lean), values(usual))


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "max_grad_norm=0"), ({"gradient_accumulation_steps": 2}, "cannot accumulate")]
)
def test_trainer_cannot_clip_or_accumulate_with_the_update_in_backward(options, cause, checkpoint, tmp_path):
    with pytest.raises(RuntimeError, match=cause):
        train(WAYS["chosen"](checkpoint), tmp_path, optimizer={"in_backward": True}, **options)


KILLED_SAVES = """
import itertools, os, pathlib, shutil, signal, torch, kt_kernel
model = kt_kernel.from_pretrained(sys.argv[1], threads=1).requires_grad_()
model.save_pretrained(folder := pathlib.Path(sys.argv[2], "old"))
for parameter in model.parameters():
    parameter.data.neg_()
for last in range(1, 40):
    shutil.copytree(folder, target := folder.with_name(f"killed-{last}"))
    if not (child := os.fork()):
        events = itertools.count(1)
        def count(event, arguments):
            if event in ("os.rename", "os.remove") and next(events) == last:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        model.save_pretrained(target)
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    if status == 0:
        break
"""


@pytest.mark.slow
def test_a_kill_at_any_rename_of_a_save_leaves_the_old_model_or_the_new(checkpoint, tmp_path):
    result = run_python(KILLED_SAVES, checkpoint, tmp_path)
    *killed, last = map(int, result.stdout.split())
    assert (set(killed), last) == ({-signal.SIGKILL}, 0), result.stderr
    old, found = values(load(checkpoint)), []
    for number in range(1, len(killed) + 2):
        saved = values(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"killed-{number}"))
        found.append({saved[name].equal(value) - saved[name].equal(-value) for name, value in old.items()})
    assert found == [{1}] * found.count({1}) + [{-1}] * found.count({-1})
    assert min(found.count({1}), found.count({-1})) > 1
    assert len(list(Path(tmp_path, f"killed-{number}").glob("*.safetensors"))) == 3
