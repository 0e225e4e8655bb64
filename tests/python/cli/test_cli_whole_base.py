"""A model that is saved whole keeps the tensors of its base that transformers does not load."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from cli_support import slow
from hf_support import assert_same_logits, edit_tensors, logits
from quantised_checkpoints import fp8_blocks, write_quantised
from tiny_models import write_complete_checkpoint

import kt_kernel
from kt_kernel.checkpoint._open import open_local

PROCESSOR = '{"patch_size": 16}'


def tensors(folder):
    return {name: tensor.read() for name, tensor in open_local(folder).tensors.items()}


def write_base(folder, family):
    """With a copy of its last layer where the published model has one that predicts further tokens."""
    last, further = {
        "qwen3_5_moe": ("model.language_model.layers.1.", "mtp.layers.0."),
        "deepseek_v3": ("model.layers.2.", "model.layers.3."),
        "glm4_moe": ("model.layers.2.", "model.layers.3."),
    }.get(family, ("no such layer", ""))

    def add(weights):
        weights |= {name.replace(last, further): -one for name, one in weights.items() if name.startswith(last)}

    edit_tensors(write_complete_checkpoint(folder, family) / "model.safetensors", add)
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return folder


def assert_whole(folder, base):
    """Returns the names of the tensors that differ."""
    saved, original = tensors(folder), tensors(base)
    assert {name: one.shape for name, one in saved.items()} == {name: one.shape for name, one in original.items()}
    config, expected = (json.loads(Path(one, "config.json").read_text()) for one in (folder, base))
    for key in ("architectures", "model_type", "vision_config"):
        assert config.get(key) == expected.get(key)
    if "vision_config" in config:
        assert Path(folder, "preprocessor_config.json").read_text() == PROCESSOR
    return {name for name in saved if not torch.equal(saved[name], original[name])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen3_5_moe", "experts"),
        *slow(("qwen3_5_moe", "full"), ("llama4", "experts+lora"), ("glm4_moe", "experts"), ("gemma4", "full")),
    ],
)
def test_a_run_that_trains_weights_keeps_every_tensor_and_resumes(kt_moe, sums, family, method, tmp_path):
    base = write_base(tmp_path / "base", family)
    options = "--steps", 2, "--save-steps", 1, "--learning-rate", 0.01, "--threads", 1, "--dtype", "float32"
    outcome = kt_moe("train", "--model", base, "--data", sums, "--method", method, *options, "--output", "run")
    assert outcome.status == 0, outcome.err
    changed = assert_whole("run/model", base)
    assert any(".experts." in name for name in changed)
    assert not [name for name in changed if any(part in name for part in ("vis", "mtp.", "layers.3."))]

    published = getattr(transformers, json.loads((base / "config.json").read_text())["architectures"][0])
    stock, report = published.from_pretrained("run/model", experts_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    assert_same_logits(logits(kt_kernel.from_pretrained("run/model", threads=1)), logits(stock))

    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("model", "checkpoint-2"))
    assert "after step 1" in kt_moe("train", "--resume", "resumed").line("resuming")
    torch.testing.assert_close(tensors("resumed/model"), tensors("run/model"), rtol=0, atol=0)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", ["qwen3_5_moe", *slow("llama4", "deepseek_v3")])
def test_a_model_saved_over_its_own_checkpoint_stays_whole(family, tmp_path):
    base = write_base(tmp_path / "base", family)
    model = kt_kernel.from_pretrained(shutil.copytree(base, tmp_path / "own"), threads=1)
    for _ in range(3):
        model.save_pretrained(tmp_path / "own")
        assert assert_whole(tmp_path / "own", base) == set()
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


def test_the_unloaded_layer_of_a_quantised_base_is_saved_as_its_values(tmp_path):
    quantised, decoded = write_quantised(tmp_path, fp8_blocks())

    def add(weights):
        weights |= {name.replace("model.layers.0.", "mtp."): one.clone() for name, one in weights.items()}

    for folder in (quantised, decoded):
        edit_tensors(folder / "model.safetensors", add)
    kt_kernel.from_pretrained(quantised, threads=1).save_pretrained(tmp_path / "saved")
    saved = tensors(tmp_path / "saved")
    assert "mtp.mlp.experts.0.up_proj.weight" in saved
    torch.testing.assert_close(saved, tensors(decoded), rtol=0, atol=0)


def test_trained_weights_are_saved_though_the_base_has_gone(tmp_path):
    model = kt_kernel.from_pretrained(write_base(tmp_path / "base", "qwen3_5_moe"), threads=1)
    shutil.rmtree(tmp_path / "base")
    with pytest.warns(UserWarning, match="base has been removed or changed"):
        model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(kt_kernel.from_pretrained(tmp_path / "saved", threads=1)), logits(model))


def test_a_model_that_was_cut_short_is_saved_without_the_other_layers(tmp_path):
    base = write_base(tmp_path / "base", "deepseek_v3")
    kt_kernel.from_pretrained(base, threads=1, num_hidden_layers=2).save_pretrained(tmp_path / "saved")
    assert {name.split(".")[2] for name in tensors(tmp_path / "saved") if ".layers." in name} == {"0", "1"}
