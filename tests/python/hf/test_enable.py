"""`kt_kernel.enable` and `kt-moe run`."""

import json
import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from hf_support import PROJECTIONS, logits, lora_config, offloaded
from tiny_models import EXPERTS, HIDDEN, INTERMEDIATE, tiny_config, tiny_model, write_tiny_checkpoint
from transformers import AutoModelForCausalLM

import kt_kernel
from kt_kernel.launch import _enable
from kt_kernel.models._experts import offloaded_modules


@pytest.fixture(autouse=True)
def stock_again_afterwards(monkeypatch):
    monkeypatch.setattr(_enable, "_options", None)
    monkeypatch.setattr(base := transformers.PreTrainedModel, "from_pretrained", vars(base)["from_pretrained"])
    monkeypatch.setattr(base := transformers.PreTrainedConfig, "get_config_dict", vars(base)["get_config_dict"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("model"))


def formats(model):
    return [experts.packed.weight_format.name for experts in offloaded_modules(model).values()]


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, transformers.Qwen3MoeForCausalLM])
def test_from_pretrained_gives_a_moe_model_our_experts_with_the_latest_options(loader, checkpoint):
    kt_kernel.enable(threads=1)
    model = loader.from_pretrained(checkpoint, router_aux_loss_coef=0.25, dtype="float32")
    assert torch.equal(logits(model), logits(offloaded()))
    assert (model.config.router_aux_loss_coef, model.name_or_path) == (0.25, str(checkpoint))
    kt_kernel.enable("int8")
    assert formats(loader.from_pretrained(pretrained_model_name_or_path=checkpoint)) == ["int8"] * 2


@pytest.mark.parametrize("loader", [transformers.AutoModel, transformers.AutoModelForSequenceClassification])
def test_the_class_is_the_one_asked_for_and_may_have_a_new_head(loader, checkpoint):
    expected = loader.from_pretrained(checkpoint)
    kt_kernel.enable()
    model = loader.from_pretrained(checkpoint)
    assert (type(model), formats(model)) == (type(expected), ["bf16"] * 2)
    torch.testing.assert_close(model.base_model.state_dict(), expected.base_model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_other_models_are_left_alone_in_silence(tmp_path, capsys):
    write_tiny_checkpoint(tmp_path, "llama")
    kt_kernel.enable()
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(tiny_model("llama")))
    assert "kt-moe" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "settings"), [("jetmoe", {"kv_channels": 8}), ("qwen3_moe", {"hidden_act": "relu"})]
)
def test_a_family_that_we_cannot_take_is_named_in_a_warning(family, settings, tmp_path):
    AutoModelForCausalLM.from_config(tiny_config(family, **settings)).save_pretrained(tmp_path)
    kt_kernel.enable()
    with pytest.warns(UserWarning, match=f"experts of {family} in transformers {transformers.__version__} in PyTorch"):
        assert formats(AutoModelForCausalLM.from_pretrained(tmp_path)) == []


def test_a_checkpoint_that_only_transformers_reads_is_taken_after_loading(tmp_path):
    (stock := tiny_model()).config.save_pretrained(tmp_path)
    torch.save(stock.state_dict(), tmp_path / "pytorch_model.bin")
    kt_kernel.enable(threads=1)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(offloaded()))


def test_bad_options_are_refused(checkpoint):
    with pytest.raises(ValueError, match="weights must be one of"):
        kt_kernel.enable("fp7")
    kt_kernel.enable()
    with pytest.raises(ValueError, match="no quantization_config"):
        AutoModelForCausalLM.from_pretrained(checkpoint, quantization_config=transformers.FineGrainedFP8Config())


@pytest.mark.parametrize("adapt_experts", [True, False])
def test_a_search_for_linear_classes_finds_the_experts_unless_told_not_to(adapt_experts, checkpoint, capsys):
    kt_kernel.enable(adapt_experts=adapt_experts)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    found = {name.split(".")[-1] for name, module in model.model.named_modules() if "Linear" in type(module).__name__}
    capsys.readouterr()
    model = peft.get_peft_model(model, lora_config(target_modules=list(found)))
    on_experts = adapt_experts * 2 * EXPERTS * 3 * (2 * HIDDEN + 3 * INTERMEDIATE)
    others = 2 * 4 * 3 * 2 * HIDDEN
    assert model.get_nb_trainable_parameters()[0] == on_experts + others
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"kt-moe runs 2 layers of {EXPERTS} experts (bf16")
    assert line.endswith(f"has {on_experts:,} values on them and {others:,} on other layers")


def test_adapt_experts_false_leaves_target_parameters_and_saved_adapters_as_they_are(checkpoint, tmp_path):
    kt_kernel.get_peft_model(offloaded(), lora_config(target_modules=PROJECTIONS)).save_pretrained(tmp_path)
    kt_kernel.enable(adapt_experts=False)
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(checkpoint), tmp_path)
    assert sum(".experts." in name and "lora_" in name for name in model.state_dict()) == 8


def kt_moe_run(*command, **variables):
    command = [sys.executable, "-m", "kt_kernel.cli", "run", *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


PARENT = """
import subprocess, sys
print("torch" in sys.modules, sys.argv[3:], flush=True)
sys.exit(subprocess.run([sys.executable, "-c", *sys.argv[1:3]]).returncode + 7)
"""
CHILD = """
import peft, sys, transformers
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.experts.down_proj, sys.theirs)
"""


@pytest.mark.slow
def test_run_reaches_a_child_process_and_passes_on_arguments_status_and_another_sitecustomize(checkpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.theirs = 'ran too'")
    words = ["--threads", "a b; $HOME"]
    result = kt_moe_run(
        "--weights", "int8", sys.executable, "-c", PARENT, CHILD, checkpoint, *words, PYTHONPATH=str(tmp_path)
    )
    assert result.returncode == 7, result.stderr
    parent, child = result.stdout.splitlines()
    assert parent == f"False {words}"
    assert "int8" in child
    assert child.endswith("ran too")


@pytest.mark.parametrize(("command", "message"), [([], "name the program"), (["--", "./absent"], "./absent: No such")])
def test_run_without_a_program_says_so(command, message, capsys):
    from kt_kernel.cli import main

    assert main(["run", *command]) == 2
    assert message in capsys.readouterr().err


def test_options_in_the_environment_must_be_json(monkeypatch):
    monkeypatch.setenv("KT_MOE_OPTIONS", json.dumps({"threads": 3}))
    assert _enable.options_from_environment() == {"threads": 3}
    monkeypatch.setenv("KT_MOE_OPTIONS", "threads=3")
    with pytest.raises(ValueError, match="KT_MOE_OPTIONS must be a JSON object"):
        _enable.options_from_environment()
