"""Checkpoints that come with model code, as DeepSeek's and Kimi's do."""

import json

import pytest
import torch
from hf_support import assert_same_logits, edit_json, logits, run_python
from tiny_models import tiny_model, write_tiny_checkpoint
from transformers import AutoConfig

import kt_kernel
from kt_kernel.cli import main
from kt_kernel.models._experts import offloaded_modules

CONFIG_CODE = """
from transformers import PreTrainedConfig

class DeepseekV3Config(PreTrainedConfig):
    model_type = {!r}
"""
OWN_MODEL = """
from transformers import DeepseekV3ForCausalLM

class OwnForCausalLM(DeepseekV3ForCausalLM):
    pass
"""


@pytest.fixture(params=["deepseek_v3", "kimi_k2"])
def published(request, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = write_tiny_checkpoint(tmp_path / request.param, "deepseek_v3")
    (folder / "configuration_deepseek.py").write_text(CONFIG_CODE.format(request.param))
    (folder / "modeling_deepseek.py").write_text("raise AssertionError('the model code was run')")
    code = {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    }
    edit_json(folder / "config.json", model_type=request.param, auto_map=code)
    return folder


def test_they_load_as_transformers_own_model_whatever_is_trusted(published, tmp_path):
    expected = logits(tiny_model("deepseek_v3"))
    assert_same_logits(logits(model := kt_kernel.from_pretrained(published, threads=1)), expected)
    assert model.name_or_path == str(published)
    for options in ({}, {"config": AutoConfig.from_pretrained(published, trust_remote_code=True)}):
        with pytest.warns(UserWarning, match="model code is not run"):
            model = kt_kernel.from_pretrained(published, threads=1, trust_remote_code=True, **options)
        assert_same_logits(logits(model), expected)
    model.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved/config.json").read_text())
    assert saved["model_type"] == "deepseek_v3"
    assert "auto_map" not in saved


def test_overrides_reach_their_config_and_the_commands_read_it(published, capsys):
    model = kt_kernel.from_pretrained(published, threads=1, num_experts_per_tok=3, dtype=torch.bfloat16)
    assert (model.config.num_experts_per_tok, model.dtype) == (3, torch.bfloat16)
    assert main(["inspect", str(published)]) == 0
    assert "DeepseekV3ForCausalLM" in capsys.readouterr().out


@pytest.mark.parametrize("published", ["deepseek_v3"], indirect=True)
def test_code_for_another_model_is_run_if_it_is_trusted(published):
    (published / "modeling_own.py").write_text(OWN_MODEL)
    code = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_json(published / "config.json", architectures=["OwnForCausalLM"], auto_map=code)
    model = kt_kernel.from_pretrained(published, threads=1, trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"
    assert offloaded_modules(model)


@pytest.mark.slow
def test_after_enable_the_model_cards_lines_give_packed_experts(published):
    code = """
import kt_kernel, transformers
kt_kernel.enable(threads=1)
config = transformers.AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=True)
for options in ({}, {"config": config}):
    print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True, **options))
"""
    done = run_python(code, published)
    assert done.stdout.count("PackedLinearExperts") == 2, done.stderr
