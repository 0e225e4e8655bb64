"""`inspect` and `verify`."""

import re
import shutil

import pytest
import torch
import transformers
from tiny_models import EXPERTS, HIDDEN, INTERMEDIATE, LAYERS, SPARSE, tiny_config

from kt_kernel import _core
from kt_kernel.benchmark._verification import compare, default_tolerance
from kt_kernel.ops._packed import PackedExperts


def row(outcome, start):
    return re.split(r"\s{2,}", next(line for line in outcome.out.splitlines() if line.startswith(start)))


def test_inspect_needs_only_the_config(kt_moe, tmp_path):
    tiny_config("qwen2_moe").save_pretrained(tmp_path)
    outcome = kt_moe("inspect", tmp_path)
    assert outcome.status == 0
    _, home, count, parameters = row(outcome, "model.layers.*.mlp.experts")
    assert home.startswith(f"kt-moe: {EXPERTS} experts of {HIDDEN} x {INTERMEDIATE}")
    assert (count, parameters) == (str(LAYERS), f"{LAYERS * EXPERTS * 3 * HIDDEN * INTERMEDIATE:,}")
    homes = {
        "model.embed_tokens": "PyTorch",
        "model.layers.*.mlp.shared_expert.up_proj": "kt-moe: linear",
        "model.layers.*.self_attn ": "kt-moe: attention",
        "model.norm": "kt-moe: norm",
        "lm_head": "kt-moe: head and loss",
    }
    assert {name: row(outcome, name)[1] for name in homes} == homes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "left"),
    [
        *((one, "no layer") for one in SPARSE if "qwen4" not in one),
        ("qwen4_moe_text", "Qwen4MoeTextPLELayer"),
        ("jamba", "JambaMambaMixer"),
    ],
)
def test_inspect_names_the_layers_that_still_run_in_pytorch(kt_moe, tmp_path, family, left):
    tiny_config(family, **SPARSE.get(family, {})).save_pretrained(tmp_path)
    assert row(kt_moe("inspect", tmp_path), "in PyTorch")[1].partition(",")[0] == left


def test_inspect_gives_the_memory_of_a_large_model(kt_moe, tmp_path):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 48}
    transformers.Qwen3MoeConfig(**sizes).save_pretrained(tmp_path)
    outcome = kt_moe("inspect", tmp_path, "--rank", 8)
    assert row(outcome, "bf16")[1] == "58.0 GB"  # 48 x 128 x 3 x 2048 x 768 weights
    assert [row(outcome, name)[1] for name in ("fp8", "int4", "mxfp4")] == ["29.0 GB", "16.3 GB", "15.4 GB"]
    on_experts, on_attention = 128 * (4 * (2048 + 2 * 768) + 2 * (768 + 2048)), 8 * (4 * 2048 + 2 * 2048 + 2 * 256)
    assert outcome.line("adapters").startswith(f"2.0 GB for {48 * (on_experts + on_attention):,} values")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (tiny_config("llama").to_json_string(), "no routed experts"),
        (tiny_config(hidden_act="tanh").to_json_string(), "its activation"),
        ('{"model_type": "qwen3_moe",', "config.json cannot be used"),
        ('{"model_type": "absent"}', "absent"),
    ],
    ids=["dense", "activation", "damaged", "unknown"],
)
@pytest.mark.parametrize("command", ["inspect", "verify", "train"])
def test_a_model_that_cannot_be_taken_is_refused(kt_moe, tmp_path, cli_checkpoint, sums, command, config, cause):
    folder = shutil.copytree(cli_checkpoint, tmp_path / "model")
    (folder / "config.json").write_text(config)
    assert cause in kt_moe(command, *(("--data", sums, "--model") if command == "train" else ()), folder).cause


@pytest.mark.parametrize(("lost", "cause"), [("tokenizer*", "tokenizer"), ("*.safetensors", "safetensors")])
def test_verify_names_missing_files(kt_moe, tmp_path, cli_checkpoint, lost, cause):
    folder = shutil.copytree(cli_checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    assert cause in kt_moe("verify", folder).cause


def test_verify_never_takes_random_weights_for_its_reference(kt_moe, tmp_path, cli_checkpoint):
    folder = shutil.copytree(cli_checkpoint, tmp_path / "model")
    tiny_config(attention_bias=True).save_pretrained(folder)
    assert "no reference" in kt_moe("verify", folder).cause


@pytest.mark.parametrize("options", [(), ("--layers", 1, "--pools", 2)])
def test_verify_passes_a_sound_model_on_every_tier(kt_moe, cli_checkpoint, options):
    tier = _core.isa()
    outcome = kt_moe("verify", cli_checkpoint, *options)
    assert outcome.status == 0, outcome.out + outcome.err
    for name in _core.available_isas():
        assert re.findall(rf"kt-moe {name} +(\w+) .* ok", outcome.out) == ["prefill", "decode"]
    assert _core.isa() == tier


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda e, p: (e, {"gate": "up", "up": "gate"}.get(p, p)), lambda e, p: (e ^ 1, p)])
def test_verify_fails_when_weights_are_mixed_up(kt_moe, cli_checkpoint, monkeypatch, damage):
    store = PackedExperts.store
    monkeypatch.setattr(PackedExperts, "store", lambda self, e, p, *rest: store(self, *damage(e, p), *rest))
    outcome = kt_moe("verify", cli_checkpoint)
    assert outcome.status == 1
    assert outcome.line("result").startswith("mismatch on kt-moe")


def test_a_poor_stock_run_cannot_widen_the_tolerance_without_bound():
    errors = [0.001, 0.03, 0.7, torch.nan]
    assert [default_tolerance([0.0, error]) for error in errors] == [0.02, 0.06, 0.1, 0.02]


def test_a_nan_or_another_token_is_a_mismatch_and_a_tie_is_not():
    reference = torch.randn(200, 100, generator=torch.Generator().manual_seed(0))
    reference[-1, :3] = torch.tensor([5.0, 4.999, 4.0])

    def verdict(token, value):
        logits = reference.clone()
        logits[-1, token] = value
        return compare(logits, reference).verdict(0.02)

    assert [verdict(0, 5.01), verdict(1, 5.01), verdict(2, 5.01)] == ["ok", "ok, near tie", "MISMATCH"]
    assert verdict(0, torch.nan) == "MISMATCH"
