"""`kt-moe train --method`, and what `inspect` says of it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from cli_support import losses, slow, start
from tiny_models import EXPERTS, HIDDEN, INTERMEDIATE, LAYERS, tiny_model

from kt_kernel import _core

EXPERT = 3 * HIDDEN * INTERMEDIATE
STACKS = [f"model.layers.{layer}.mlp.experts.{name}" for layer in range(2) for name in ("gate_up_proj", "down_proj")]


@pytest.fixture
def train(kt_moe, cli_checkpoint, sums):
    common = "--model", cli_checkpoint, "--data", sums, "--learning-rate", 0.01, "--dtype", "float32", "--threads", 1
    return lambda options: kt_moe("train", *common, *options.split())


def saved(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.state_dict()


def changed(folder):
    base = tiny_model().state_dict()
    return {name: value != base[name] for name, value in saved(folder).items() if not value.equal(base[name])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "is_trained"),
    [
        ("--method full", lambda name: True),
        *slow(
            ("--method experts --layers 1 --experts 0,2-3 --update-in-backward", lambda name: "1.mlp.experts" in name),
            ("--method experts+lora --rank 2", lambda name: "_proj" in name),
            ("--method experts --expert-share 0.5 --weights int4 --packing", lambda name: "experts" in name),
        ),
    ],
)
def test_each_way_learns_what_it_should_and_resumes_on_the_same_bits(options, is_trained, train, kt_moe):
    before, after = losses(train(f"{options} --steps 4 --save-steps 2 --output whole"))
    assert after < before - 0.02
    assert set(moved := changed("whole/model")) == set(filter(is_trained, tiny_model().state_dict()))
    if "--experts" in options:
        assert moved[STACKS[-1]].flatten(1).any(1).nonzero().flatten().tolist() == [0, 2, 3]
    assert transformers.AutoTokenizer.from_pretrained("whole/model").chat_template
    for gone in (["model"], ["model", "checkpoints/checkpoint-4"]):
        shutil.copytree("whole", folder := f"cut-{len(gone)}")
        for name in gone:
            shutil.rmtree(Path(folder, name))
        assert losses(kt_moe("train", "--resume", folder)) == [before, after]
        torch.testing.assert_close(saved(f"{folder}/model"), saved("whole/model"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--layers 1", "--layers needs --method experts or experts+lora"),
        ("--method full --rank 4", "--rank needs --method lora or experts+lora"),
        ("--method full --dpo", "--dpo needs --method lora"),
        ("--method full --weights int4", "quantised weights cannot be trained"),
        ("--method full --update-in-backward --accumulation 2", "keeps no gradients"),
        ("--method full --update-in-backward --max-grad-norm 1", "keeps no gradients"),
        ("--method experts --layers 3-1", "rising ranges"),
        ("--method experts --layers 0-99999999999", "rising ranges"),
        ("--method experts --layers 1,2", "layer 2 has no routed experts"),
        ("--method experts --experts 6", "no expert 6"),
        ("--method experts --expert-share 1.5", "a share above 0"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_model_loads(options, cause, train):
    outcome = train(options)
    assert cause in outcome.cause
    assert "tier" not in outcome.out


def test_a_run_that_cannot_fit_is_refused_with_the_need_and_the_supply(train, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert re.search(r"need [\d.]+ kB, and 5.0 kB is free", train("--method full").cause)
    monkeypatch.setattr(_core, "available_memory", lambda: 100_000)
    monkeypatch.setattr("kt_kernel.train._planner.memory_of_process", lambda _: 0)
    assert re.search(r"--method full needs [\d.]+ GB .* 0.0001 GB is available: kt", train("--method full").cause)


def test_a_quantised_checkpoint_is_refused(train, cli_checkpoint):
    config = Path(shutil.copytree(cli_checkpoint, "fp8"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    assert "--weights bf16 expands them" in train("--method experts --model ./fp8").cause


def test_a_dry_run_keeps_nothing(train):
    outcome = train("--method experts --dry-run")
    assert outcome.line("trained") == f"{LAYERS * EXPERTS * EXPERT:,} parameters"
    assert outcome.line("disk").endswith("for checkpoints and the model")
    assert not Path("output").exists()


@pytest.mark.slow
def test_inspect_sizes_each_way(kt_moe, tmp_path, monkeypatch):
    transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128).save_pretrained(tmp_path)
    monkeypatch.setattr("kt_kernel.base._machine.cpu_flags", lambda: {"avx512_bf16"})
    monkeypatch.setattr(_core, "available_memory", lambda: 150 * 10**9)
    monkeypatch.setattr("kt_kernel.train._planner.memory_of_process", lambda _: 0)
    outcome = kt_moe("inspect", tmp_path)
    trained, usual, lean, checkpoint = re.findall(r"[\d,.]{4,}", full := outcome.line("full"))
    assert (trained, checkpoint, full.endswith("in backward")) == ("30,532,122,624", "122.4", True)
    # The weights, moments and gradients take 183.4 GB, and 122.4 GB without gradients. The rest is for a step.
    assert 183.4 < float(usual) < 193
    assert 122.4 < float(lean) < 132
    assert re.search(r"int4 +3,623,878,656 .* 68.3 GB +yes$", outcome.line("experts"))


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole(train, kt_moe, cli_checkpoint, sums):
    options = "--method full --steps 12 --save-steps 1"
    common = "--model", cli_checkpoint, "--data", sums, "--learning-rate", 0.01, "--dtype", "float32", "--threads", 1
    process = start(*common, *options.split(), "--output", "killed")
    while process.poll() is None and not Path("killed/checkpoints/.unfinished/checkpoint-3/.unfinished").exists():
        pass
    process.kill()
    process.communicate()
    assert not Path("killed/checkpoints/checkpoint-3").exists()
    assert changed("killed/checkpoints/checkpoint-2")
    assert kt_moe("train", "--resume", "killed").line("resuming").startswith("after step 2")
    assert train(f"{options} --output whole").status == 0
    torch.testing.assert_close(saved("killed/model"), saved("whole/model"), rtol=0, atol=0)
