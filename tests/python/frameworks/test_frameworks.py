"""LLaMA-Factory, ms-swift and Axolotl, each as published, from its own command line and in its own environment."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from frameworks import FRAMEWORKS, GRANITE, ROOT, compare, describe
from safetensors.torch import load_file
from tiny_models import write_tiny_checkpoint
from transformers.utils import cached_file

from kt_kernel.checkpoint._open import open_local

pytestmark = pytest.mark.slow
STEPS = 4


@pytest.fixture(scope="module", params=FRAMEWORKS)
def framework(request, tmp_path_factory):
    work = tmp_path_factory.mktemp(request.param)
    # The transformers that LLaMA-Factory pins lays Granite's experts out otherwise.
    sizes = {"dtype": torch.bfloat16, "moe_intermediate_size": 32}  # stock's grouped product needs a multiple of 8
    model = write_tiny_checkpoint(work / "model", **sizes) if request.param == "llamafactory" else GRANITE
    yield FRAMEWORKS[request.param](model, work)
    shutil.rmtree(work)


def learning(framework):
    """Fast enough that a few steps move the loss by far more than the 2% allowed."""
    return {"learning_rate": 0.001 if framework.model == GRANITE else 0.02}


@pytest.fixture(scope="module")
def first(framework):
    return framework.train("first", STEPS, save_steps=2, **learning(framework))


def adapter(run):
    return load_file(run.checkpoint / "adapter_model.safetensors")


def test_pip_finds_no_conflict(framework):
    assert "No broken requirements" in framework.call("python", "-m", "pip", "check")


def test_its_all_target_trains_the_experts_and_one_line_says_so(first):
    on_experts = {name: tensor for name, tensor in adapter(first).items() if ".experts." in name}
    assert len(on_experts) == 4 * len({name.partition(".experts.")[0] for name in on_experts}) >= 8
    assert all(tensor.any() for tensor in on_experts.values())
    assert first.log.count(f"has {sum(tensor.numel() for tensor in on_experts.values()):,} values on them") == 1


def test_its_resume_ends_where_the_unbroken_run_did(framework, first):
    halfway = str(first.checkpoint.with_name("checkpoint-2"))
    resumed = framework.train("resumed", STEPS, resume_from_checkpoint=halfway, **learning(framework))
    assert resumed.losses == pytest.approx(first.losses, rel=1e-4)
    torch.testing.assert_close(adapter(resumed), adapter(first))


def test_the_loss_follows_the_same_run_without_us(framework):
    ours, stock = runs = compare(framework, STEPS, learning_rate=learning(framework)["learning_rate"] / 2)
    print(describe(framework.name, runs), ours.losses, stock.losses)
    assert ("kt-moe runs" in ours.log, "kt-moe runs" in stock.log) == (True, False)
    assert adapter(ours).keys() == adapter(stock).keys()
    assert any(".experts." in name for name in adapter(stock))
    assert ours.losses == pytest.approx(stock.losses, rel=0.02)
    assert stock.losses[-1] < 0.95 * stock.losses[0]


COMPARE = """
import json, sys, peft, torch, transformers
def load(name): return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
torch.set_grad_enabled(False)
merged, base = load(sys.argv[3]).state_dict(), load(sys.argv[1])
key = next(key for key in merged if key.endswith("experts.gate_up_proj"))
before = base.state_dict()[key].float().clone()
expected = peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().state_dict()[key].float()
print(json.dumps([float((merged[key] - expected).norm() / (expected - before).norm()), "kt_kernel" in sys.modules]))
"""


def test_its_merge_is_that_of_stock_peft_under_the_checkpoints_names(framework, first):
    merged = framework.merge(first.checkpoint)
    log = framework.call("python", "-c", COMPARE, framework.model, first.checkpoint, merged)
    error, used_us = json.loads(log.splitlines()[-1])
    print(framework.name, error)
    assert error < 0.1  # of the adapter's own change, which BF16 rounds coarsely
    assert not used_us
    origin = Path(cached_file(framework.model, "config.json")).parent
    assert open_local(merged).tensors.keys() == open_local(origin).tensors.keys()


only_llamafactory = pytest.mark.parametrize("framework", ["llamafactory"], indirect=True)


@only_llamafactory
def test_dpo_follows_the_same_run_without_us(framework, first, tmp_path):
    pairs = [{"prompt": f"{n} weeks?", "chosen": f"{7 * n} days.", "rejected": "Who knows."} for n in range(8)]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    columns = {name: name for name in pairs[0]}
    info = {"chats": {"file_name": "pairs.json", "ranking": True, "columns": columns}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    new = framework.train("dpo", 2, data=tmp_path, stage="dpo", learning_rate=0.002)
    assert new.losses[0] == pytest.approx(math.log(2), abs=1e-3)  # the reference is the policy at its start
    # The loss turns on a small difference of log-probabilities, which BF16 layers move by more than the tolerance.
    ours, stock = framework.with_and_without_us(
        "dpo", new.checkpoint, STEPS, data=tmp_path, stage="dpo", learning_rate=0.002, bf16=False
    )
    print(ours.losses, stock.losses)
    # Stock's own last loss moves by 0.007 when rounding changes the checkpoint that it starts from.
    assert ours.losses == pytest.approx(stock.losses, abs=0.012)
    assert stock.losses[-1] < 0.95 * math.log(2)


@only_llamafactory
def test_two_processes_follow_the_same_run_without_us(framework, first):
    ours, stock = framework.with_and_without_us("two", first.checkpoint, STEPS, processes=2, **learning(framework))
    print(ours.losses, stock.losses)
    assert ours.log.count("values on them") == 1
    assert len(list(ours.checkpoint.glob("rng_state_*.pth"))) == 2
    assert ours.losses == pytest.approx(stock.losses, rel=0.02)


@only_llamafactory
def test_a_full_fine_tuning_trains_the_experts_as_it_does_without_us(framework):
    def experts(folder):
        tensors = sorted(open_local(folder).tensors.items())
        return torch.cat([tensor.read().flatten().float() for name, tensor in tensors if ".experts." in name])

    settings = {"finetuning_type": "full", "learning_rate": 0.02, "adam_epsilon": 0.01, "bf16": False}
    ours, stock = (framework.train(f"full-{is_ours}", STEPS, is_ours, **settings) for is_ours in (True, False))
    assert ours.losses == pytest.approx(stock.losses, rel=0.02)
    found, expected = (experts(run.checkpoint) - experts(framework.model) for run in (ours, stock))
    assert (found - expected).norm() < 0.1 * expected.norm()


@only_llamafactory
def test_our_own_tests_pass_on_the_oldest_transformers_and_peft(framework):
    versions = framework.call("python", "-m", "pip", "freeze").split()
    assert {"transformers==5.6.0", "peft==0.18.1"} <= set(versions)
    names = "stock_peft", "packed_tensors", "enable", "full_fine_tuning", "clipping"
    files = [ROOT / "tests/python/hf" / f"test_{name}.py" for name in names]
    files.append(ROOT / "tests/python/test_private_names.py")
    families = f"{ROOT}/tests/python/hf/test_families.py"
    families += "::test_experts_loaded_from_disk_match_stock_in_output_and_all_gradients"
    others = ["-k", "not dpo"]  # that TRL's DPOTrainer imports only after LLaMA-Factory has mended it
    log = framework.call("pytest", "-q", "--disable-warnings", "-p", "no:cacheprovider", *others, *files, families)
    assert " passed" in log.splitlines()[-1]
