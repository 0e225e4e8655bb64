"""What a run adapts, and what it says of the servers that can take the result."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import transformers
from cli_support import adapter, assert_same_adapter, slow
from tiny_models import complete_config, write_complete_checkpoint
from torch import nn

from kt_kernel.export._base import Base
from kt_kernel.models._recognition import meta_model
from kt_kernel.train import _folder
from kt_kernel.train._lora import choose_targets
from kt_kernel.train._settings import Settings, new_settings

ATTENTION = {f"self_attn.{letter}_proj" for letter in "qkvo"}
GATE_UP, DOWN = "mlp.experts.base_layer", "mlp.experts"
LATENT = {f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")}


def adapted_modules(run):
    return {re.fullmatch(r"base_model\.model\.(.*)\.lora_[AB]\.weight", name)[1] for name in adapter(run)}


def within_layers(run):
    return {re.sub(r".*layers\.\d+\.", "", name) for name in adapted_modules(run)}


@pytest.fixture
def train_family(kt_moe, sums):
    def run(family, *options):
        if not Path(family).exists():
            write_complete_checkpoint(Path(family), family)
        common = "--data", sums, "--steps", 2, "--rank", 3, "--threads", 1, "--eval-fraction", 0, "--output", "run"
        return kt_moe("train", "--model", family, *common, *options)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("excluded", "left"),
    [
        ("q_proj,o_proj", {"self_attn.k_proj", "self_attn.v_proj", GATE_UP, DOWN}),
        ("experts", ATTENTION),
        *slow(("self_attn", {GATE_UP, DOWN}), ("gate_proj,up_proj", {*ATTENTION, DOWN})),
    ],
)
def test_excluded_modules_get_no_adapter(train, excluded, left):
    assert train("--exclude-modules", excluded, "--steps", 1, "--output", "run").status == 0
    assert within_layers("run") == left


@pytest.mark.slow
def test_a_whole_layer_can_be_excluded_and_stays_so_on_resume(train, kt_moe):
    assert train("--exclude-modules", "layers.0", "--steps", 2, "--save-steps", 1, "--output", "whole").status == 0
    assert {name.split(".")[2] for name in adapted_modules("whole")} == {"1"}
    shutil.copytree("whole", "resumed", ignore=shutil.ignore_patterns("adapter", "checkpoint-2"))
    assert kt_moe("train", "--resume", "resumed").status == 0
    assert_same_adapter("resumed", "whole")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--exclude-modules q_proj,proj", "--exclude-modules proj: the model has no such module"),
        ("--exclude-modules q_pro.", "--exclude-modules q_pro.: the model has no such module"),
        ("--exclude-modules q_proj --target-modules q_proj", "targets nothing"),
    ],
)
def test_an_exclusion_that_matches_nothing_or_leaves_nothing_is_refused(train, options, cause):
    assert cause in train(*options.split()).cause


def test_a_vision_projector_that_shares_the_experts_config_is_no_target(tmp_path):
    complete_config("diffusion_gemma").save_pretrained(tmp_path)
    model = Base(str(tmp_path)).model
    assert any(".embed_vision." in name for name, _ in model.named_modules())
    assert [name for name in choose_targets(model, Settings()).modules if "vision" in name] == []


@pytest.mark.slow
def test_the_servers_that_targets_rule_out_are_named_before_the_first_step(train_family, kt_moe):
    targets = "--target-modules", "all-linear,q_b_proj,kv_b_proj"
    dry = train_family("deepseek_v3", *targets, "--dry-run")
    assert dry.line("exports to") == "SGLang"
    assert re.findall(r"ruled out +(.*)", dry.out) == [
        "llama.cpp: it cannot apply adapters to kv_b_proj, q_b_proj",
        "vLLM: it cannot apply adapters to kv_b_proj",
    ]
    export = shlex.split(train_family("deepseek_v3", *targets).line("export it"))
    assert within_layers("run") & LATENT == {"self_attn.q_b_proj", "self_attn.kv_b_proj"}
    assert "--disable-shared-experts-fusion" in shlex.split(kt_moe(*export[1:]).line("SGLang"))


@pytest.mark.parametrize(
    ("family", "fuses"),
    [("qwen3_moe", False), *slow(("glm4_moe", True), ("qwen3_5_moe", True), ("qwen2_moe", True))],
)
def test_sglang_is_told_to_keep_a_shared_expert_apart(train_family, kt_moe, family, fuses):
    assert train_family(family).status == 0
    command = shlex.split(kt_moe("export", "run", "--to", "sglang").line("SGLang"))
    assert ("--disable-shared-experts-fusion" in command) == fuses


@pytest.mark.slow
def test_a_usual_name_passes_over_the_vision_tower_and_one_that_cannot_learn_is_refused(train_family):
    cause = train_family("deepseek_v4", "--target-modules", "o_b_proj,o_a_proj").cause
    assert "--target-modules o_a_proj: model.layers.0.self_attn.o_a_proj cannot be adapted" in cause
    assert train_family("gemma4", "--target-modules", "q_proj").status == 0
    assert adapted_modules("run") == {f"model.language_model.layers.{layer}.self_attn.q_proj" for layer in (0, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4", "glm4_moe", "qwen2_moe"])
def test_a_run_of_an_older_release_resumes_with_an_adapter_on_every_linear_layer(
    train_family, kt_moe, family, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(_folder, "new_settings", lambda given: replace(new_settings(given), rules=2))
        assert train_family(family, "--save-steps", 1).status == 0
    assert json.loads(Path("run/run.json").read_text())["settings"]["rules"] == 2
    stock = meta_model(transformers.AutoConfig.from_pretrained(family))
    linear = {name for name, module in stock.named_modules() if isinstance(module, nn.Linear)} - {"lm_head"}
    assert {name for name in adapted_modules("run") if ".experts" not in name} == linear
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("adapter", "checkpoint-2"))
    assert kt_moe("train", "--resume", "resumed").status == 0
    assert_same_adapter("resumed", "run")


@pytest.mark.slow
def test_the_commands_after_a_longer_run_do_not_stumble_on_what_was_made_before(train, kt_moe):
    assert kt_moe(*shlex.split(train("--steps", 1, "--output", "run").line("or merge it"))[1:]).status == 0
    Path("run/adapter.gguf").write_text("notes")
    outcome = kt_moe("train", "--resume", "run", "--steps", 2)
    for label in ("export it", "or merge it"):
        assert kt_moe(*shlex.split(outcome.line(label))[1:]).status == 0
    assert Path("run/adapter-merged-2/config.json").is_file()
    assert Path("run/adapter-2.gguf").is_file()


@pytest.mark.slow
def test_inspect_gives_the_adapters_of_qwen3_30b(kt_moe, tmp_path):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 48}
    transformers.Qwen3MoeConfig(**sizes, head_dim=128).save_pretrained(tmp_path)
    on_experts = 128 * (4 * (2048 + 2 * 768) + 2 * (768 + 2048))
    on_attention = 16 * (2 * (2048 + 4096) + 2 * (2048 + 512))
    assert 48 * (on_experts + on_attention) == 136_052_736
    assert kt_moe("inspect", tmp_path).line("adapters").startswith("2.2 GB for 136,052,736 values at rank 16")
