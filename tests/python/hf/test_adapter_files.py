"""Saving, exporting and loading adapters in each layout."""

import json
import math
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from hf_support import (
    PROJECTIONS,
    adapted,
    assert_other_logits,
    assert_same_logits,
    edit_json,
    edit_tensors,
    logits,
    lora_config,
    offloaded,
    randomise_adapters,
    run_python,
)
from safetensors.torch import load_file, save_file
from tiny_models import EXPERTS, HIDDEN, INTERMEDIATE, LAYERS, tiny_model, write_tiny_checkpoint

import kt_kernel

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."


def write_per_expert_adapter(folder, block="mlp", leaves=PROJECTIONS, ranks=(3, 3, 3), **settings):
    """As PEFT wrote it when each matrix was a module."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for layer in range(LAYERS):
        for expert in range(EXPERTS):
            for leaf, rank in zip(leaves, ranks, strict=False):
                outputs, inputs = (HIDDEN, INTERMEDIATE) if leaf in ("down_proj", "w2") else (INTERMEDIATE, HIDDEN)
                name = f"{PREFIX}model.layers.{layer}.{block}.experts.{expert}.{leaf}"
                tensors[f"{name}.lora_A.weight"] = 0.15 * torch.randn(rank, inputs, generator=generator)
                tensors[f"{name}.lora_B.weight"] = 0.15 * torch.randn(outputs, rank, generator=generator)
    lora_config(target_modules=rf".*\.experts\.\d+\.({'|'.join(leaves)})", **settings).save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS)
    return tensors


def logits_with_products_added(family, tensors, scale_of, folder):
    """The reference: each B A goes straight into the checkpoint's matrix of the same name."""

    def add_products(weights):
        for key, a in tensors.items():
            if key.endswith(".lora_A.weight"):
                name = key.removeprefix(PREFIX).removesuffix(".lora_A.weight")
                weights[f"{name}.weight"] += scale_of(name, len(a)) * tensors[key.replace("lora_A", "lora_B")] @ a

    edit_tensors(write_tiny_checkpoint(folder, family) / "model.safetensors", add_products)
    return logits(type(tiny_model(family)).from_pretrained(folder, experts_implementation="eager"))


@pytest.mark.parametrize(
    ("family", "settings", "scale_of"),
    [
        ("qwen3_moe", {}, lambda name, rank: 2),
        ("qwen2_moe", {"use_rslora": True}, lambda name, rank: 6 / math.sqrt(rank)),
        ("mixtral", {"block": "block_sparse_moe", "leaves": ["w1", "w3", "w2"]}, lambda name, rank: 2),
        ("qwen3_moe", {"leaves": ["up_proj"], "lora_alpha": 12}, lambda name, rank: 4),
        (
            "qwen3_moe",
            {"ranks": (3, 2, 3), "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"down_proj": 9}},
            lambda name, rank: (9 if "down" in name else 6) / rank,
        ),
    ],
)
def test_a_per_expert_adapter_adds_its_products_and_saves_again_for_stock_peft(family, settings, scale_of, tmp_path):
    tensors = write_per_expert_adapter(tmp_path / "old", **settings)
    expected = logits_with_products_added(family, tensors, scale_of, tmp_path / "reference")
    assert_other_logits(expected, logits(tiny_model(family)))
    model = kt_kernel.load_adapter(offloaded(family), tmp_path / "old")
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert_same_logits(logits(model), expected)
    model.save_pretrained(tmp_path / "new")
    assert_same_logits(logits(peft.PeftModel.from_pretrained(tiny_model(family), tmp_path / "new")), expected)


def test_kt_kernels_file_is_read_beside_the_attention_adapters(tmp_path):
    tensors = write_per_expert_adapter(tmp_path)
    stacked = {
        f"layers.{layer}.experts.{projection}_lora_{factor}": torch.stack(
            [
                t
                for key, t in tensors.items()
                if re.search(rf"layers\.{layer}.*{projection}_proj.lora_{factor}", key.lower())
            ]
        )
        for layer in range(LAYERS)
        for projection in ("gate", "up", "down")
        for factor in "ab"
    }
    save_file(stacked, tmp_path / "fused_expert_lora.safetensors")
    attention = randomise_adapters(peft.get_peft_model(tiny_model(), lora_config(target_modules=["q_proj"])))
    attention.save_pretrained(tmp_path)
    expected = logits_with_products_added(
        "qwen3_moe", tensors | load_file(tmp_path / WEIGHTS), lambda *_: 2, tmp_path / "reference"
    )
    assert_same_logits(logits(kt_kernel.load_adapter(offloaded(), tmp_path)), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "deepseek_v3"])
@pytest.mark.parametrize("safe_serialization", [True, False])
def test_an_adapter_of_stock_peft_loads_with_the_targets_that_it_had(family, safe_serialization, tmp_path):
    stock = randomise_adapters(peft.get_peft_model(tiny_model(family), lora_config(target_modules="all-linear")))
    stock.save_pretrained(tmp_path, safe_serialization=safe_serialization)
    assert_same_logits(logits(kt_kernel.load_adapter(offloaded(family), tmp_path)), logits(stock))


@pytest.mark.parametrize(("family", "leaves"), [("deepseek_v3", PROJECTIONS), ("mixtral", ["w1", "w2", "w3"])])
def test_an_export_has_the_checkpoints_names_and_needs_only_r_and_alpha(family, leaves, tmp_path):
    model = adapted(family, target_modules=["v_proj", "o_proj", *PROJECTIONS], use_rslora=True, lora_alpha=3)
    kt_kernel.export_adapter(model, tmp_path / "export")
    config = json.loads((tmp_path / "export" / "adapter_config.json").read_text())
    assert set(config["target_modules"]) - {"v_proj", "o_proj"} == set(leaves)
    assert not any(config[key] for key in ("use_rslora", "rank_pattern", "alpha_pattern", "target_parameters"))
    tensors = load_file(tmp_path / "export" / WEIGHTS)
    assert {len(tensor) for key, tensor in tensors.items() if "lora_A" in key} == {config["r"]}
    served = logits_with_products_added(family, tensors, lambda *_: config["lora_alpha"] / config["r"], tmp_path / "m")
    assert_same_logits(logits(model), served)


def test_a_second_adapter_loads_from_any_layout_and_a_broken_one_leaves_no_trace(tmp_path):
    write_per_expert_adapter(tmp_path / "old")
    model = adapted()
    before = logits(model)
    model.load_adapter(tmp_path / "old", "old")
    edit_tensors(tmp_path / "old" / WEIGHTS, lambda tensors: tensors.update(stray=torch.ones(1)))
    with pytest.raises(ValueError, match="stray"):
        model.load_adapter(tmp_path / "old", "broken")
    assert list(model.peft_config) == ["default", "old"]
    assert torch.equal(logits(model), before)
    model.set_adapter("old")
    edit_tensors(tmp_path / "old" / WEIGHTS, lambda tensors: tensors.pop("stray"))
    assert torch.equal(logits(model), logits(kt_kernel.load_adapter(offloaded(), tmp_path / "old")))


def test_dropout_survives_a_save_that_stock_peft_can_load(tmp_path):
    adapted(lora_dropout=0.25).save_pretrained(tmp_path)
    assert peft.LoraConfig.from_pretrained(tmp_path).lora_dropout == 0
    assert kt_kernel.load_adapter(offloaded(), tmp_path, is_trainable=True).peft_config["default"].lora_dropout == 0.25
    edit_json(tmp_path / "kt_moe.json", version=2)
    with pytest.raises(ValueError, match=r"kt_moe\.json.*version 2"):
        kt_kernel.load_adapter(offloaded(), tmp_path)


def save_by(writer, folder, seed):
    """Returns the logits. An up-only, skipping adapter has the most state outside PEFT's two files."""
    if writer in ("stock", "kt-kernel"):
        settings = {} if writer == "stock" else {"target_modules": ["q_proj"]}
        model = randomise_adapters(peft.get_peft_model(tiny_model(), lora_config(**settings)), seed)
        model.save_pretrained(folder)
        if writer == "kt-kernel":
            a, b = torch.ones(EXPERTS, 3, INTERMEDIATE), torch.ones(EXPERTS, HIDDEN, 3)
            stacks = {
                f"layers.{i}.experts.down_lora_{k}": t / 9 for i in range(LAYERS) for k, t in [("a", a), ("b", b)]
            }
            save_file(stacks, folder / "fused_expert_lora.safetensors")
        return logits(model)
    model = adapted(target_modules=["up_proj"], skip_lora=True) if writer == "up only" else adapted()
    randomise_adapters(model, seed, only="lora_A")
    if writer == "export":
        kt_kernel.export_adapter(model, folder)
    else:
        model.save_pretrained(folder, safe_serialization=writer != "pickle")
    return logits(model)


@pytest.mark.parametrize(
    ("first", "second"),
    [("up only", "export"), ("up only", "stock"), ("ours", "pickle"), ("kt-kernel", "export"), ("kt-kernel", "ours")],
)
def test_nothing_of_an_older_save_in_the_folder_reaches_the_newer_one(first, second, tmp_path):
    save_by(first, tmp_path, seed=1)
    expected = save_by(second, tmp_path, seed=2)
    model = kt_kernel.load_adapter(offloaded(), tmp_path, is_trainable=True)
    assert_same_logits(logits(model), expected)
    assert all(parameter.requires_grad for name, parameter in model.named_parameters() if ".lora_" in name)


def test_writers_of_one_folder_take_turns(tmp_path):
    models = [randomise_adapters(adapted(r=rank), seed=rank) for rank in (2, 3)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model: [model.save_pretrained(tmp_path) for _ in range(4)], models))
    loaded = logits(kt_kernel.load_adapter(offloaded(), tmp_path))
    assert any(torch.equal(loaded, logits(model)) for model in models)


@pytest.mark.parametrize(
    ("saved", "present", "message"),
    [
        ({"lora_alpha": 24}, {}, "scales .* by 8, and the adapter 'default' by 2"),
        ({"use_rslora": True}, {}, "scales"),
        ({"alpha_pattern": {"down_proj": 9}}, {}, "scales .*down_proj by 3"),
        ({"target_modules": ["gate_proj"]}, {"target_modules": ["up_proj"]}, "has only up"),
    ],
)
def test_an_existing_adapter_refuses_tensors_that_it_would_read_otherwise(saved, present, message, tmp_path):
    adapted(**saved).save_pretrained(tmp_path)
    model = randomise_adapters(adapted(**present), seed=3, only="lora_A")
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        model.load_adapter(tmp_path, "default")
    assert torch.equal(logits(model), before)


def test_modules_to_save_come_back_from_a_save_and_from_an_export(tmp_path):
    model = adapted(modules_to_save=["lm_head", "gate"])
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data.mul_(1.5)
    for save in (type(model).save_pretrained, kt_kernel.export_adapter):
        save(model, tmp_path)
        assert_same_logits(logits(kt_kernel.load_adapter(offloaded(), tmp_path)), logits(model))


KILLED_WHILE_SAVING = """
import os, peft.peft_model, torch, kt_kernel
from hf_support import logits, offloaded, randomise_adapters

def write_half_and_die(tensors, file, **options):
    write(tensors, file, **options)
    os.truncate(file, os.path.getsize(file) // 2)
    os.kill(os.getpid(), 9)

model = kt_kernel.load_adapter(offloaded(), sys.argv[1])
torch.save(logits(model), sys.argv[2])
write, peft.peft_model.safe_save_file = peft.peft_model.safe_save_file, write_half_and_die
randomise_adapters(model, seed=5).save_pretrained(sys.argv[1])
"""


@pytest.mark.slow
def test_a_new_process_gets_the_same_logits_and_its_death_during_a_save_leaves_the_last_one_whole(tmp_path):
    model, folder = adapted(), tmp_path / "adapter"
    model.save_pretrained(folder)
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    result = run_python(KILLED_WHILE_SAVING, folder, tmp_path / "logits.pt")
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert torch.equal(torch.load(tmp_path / "logits.pt"), logits(model))
    saved = (file for file in folder.iterdir() if not file.name.startswith(".unfinished"))  # the drafts and their lock
    assert {file.name: file.read_bytes() for file in saved} == files
    assert torch.equal(logits(kt_kernel.load_adapter(offloaded(), folder)), logits(model))
    model.save_pretrained(folder)
    assert {file.name for file in folder.iterdir()} == files.keys()


def test_a_full_disk_during_an_export_leaves_the_last_one_whole(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    kt_kernel.export_adapter(adapted(), tmp_path)
    files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(peft.LoraConfig, "save_pretrained", fail)
    with pytest.raises(OSError, match="No space"):
        kt_kernel.export_adapter(adapted(r=2), tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == files


@pytest.mark.parametrize("save", [lambda model, folder: model.save_pretrained(folder), kt_kernel.export_adapter])
@pytest.mark.parametrize(
    "other",
    [{"num_experts": 4}, {"num_experts": 8}, {"moe_intermediate_size": 24}, {"num_hidden_layers": 1},
     {"num_hidden_layers": 3}],
)  # fmt: skip
def test_an_adapter_for_another_model_is_an_error_that_names_the_file_and_tensor(other, save, tmp_path):
    save(adapted(model_options=other), tmp_path)
    model = offloaded()
    with pytest.raises(ValueError, match=re.escape(str(tmp_path / WEIGHTS))) as error:
        kt_kernel.load_adapter(model, tmp_path)
    assert "model.layers." in str(error.value)
    assert torch.equal(logits(model), logits(offloaded()))
    kt_kernel.get_peft_model(model, lora_config())


@pytest.mark.parametrize("file", [WEIGHTS, "adapter_config.json", "kt_moe.json"])
def test_a_truncated_adapter_file_is_named(file, tmp_path):
    adapted().save_pretrained(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-9])
    with pytest.raises(ValueError, match=file):
        kt_kernel.load_adapter(offloaded(), tmp_path)


@pytest.mark.parametrize(("folder", "message"), [(".", "has no adapter_config"), ("absent", "there is no folder")])
def test_a_folder_without_an_adapter_is_named(folder, message, tmp_path):
    with pytest.raises(FileNotFoundError, match=message):
        kt_kernel.load_adapter(offloaded(), tmp_path / folder)
