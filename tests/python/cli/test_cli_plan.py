"""`kt-moe train` plans for the memory that it has, and learns the same under every plan."""

import json
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from cli_support import PAIRS, adapter, assert_same_adapter, loss_table, slow
from test_cli_families import FAMILIES
from tiny_models import LAYERS, SCANNED, SPARSE, write_complete_checkpoint, write_tiny_checkpoint

import kt_kernel
from kt_kernel.train._activations import Activations, Shape, count_activations, decoder_layers
from kt_kernel.train._footprint import Footprint, Sizes
from kt_kernel.train._lora import add_adapters
from kt_kernel.train._plan import Demand, Rates
from kt_kernel.train._planner import Planner, Supply
from kt_kernel.train._run_plan import RunPlan
from kt_kernel.train._settings import Settings

GB = 1e9
# Ten layers, each of 1 GB of weights and 1 GB of activations.
DEMAND = Demand(
    Footprint(
        [GB] * 10, fixed=GB, gradients=0, saving=0, trained=0, flops=1e9, trained_share=0, saved_model=0, checkpoint=0
    ),
    Activations([GB] * 10, [0] * 10, working=0, logits=0),
    process=0,
    tokens=1000,
    evaluated=0,
    levels=range(11),
)


@pytest.fixture
def squeeze(monkeypatch):
    """Gives the next runs the supply that a function makes of their demand."""
    choose = RunPlan.choose

    def squeeze(supply_of):
        def squeezed(planned):
            usable = supply_of(planned._planner.demand(planned._run.settings, {}))
            planned.supply = Supply(Supply(0, 0).needed_for(usable), 0)
            choose(planned)

        monkeypatch.setattr(RunPlan, "choose", squeezed)

    return squeeze


def room_for(merged, level):
    return lambda demand: demand.besides_frozen(merged, level) + sum(demand.footprint.frozen) + 1


def test_activations_have_the_first_claim_unless_the_disk_is_the_limit():
    def fastest(disk):
        return max(DEMAND.options(18 * GB, 1), key=lambda plan: DEMAND.tokens_a_second(plan, Rates(1e11, disk, 64)))

    assert fastest(disk=10 * GB).checkpointed == 0
    assert fastest(disk=10 * GB).streamed > 0
    assert (slow_disk := fastest(disk=0.1 * GB)).streamed == 0
    assert 3 < slow_disk.checkpointed < 6


def test_no_plan_passes_its_supply_and_the_least_supply_has_one():
    assert not DEMAND.options(DEMAND.least() - 1, 1)
    for supply in (DEMAND.least() + 1, 9 * GB, 15 * GB, 30 * GB):
        assert max(plan.peak for plan in DEMAND.options(supply, 1)) <= supply


def test_batches_are_merged_evenly_and_fewer_only_if_nothing_else_fits():
    assert DEMAND.most_merged(100 * GB, wanted=5, accumulation=8) == 4
    assert DEMAND.most_merged(DEMAND.least(4), wanted=5, accumulation=8) == 4
    assert DEMAND.most_merged(DEMAND.least(4) - 1, wanted=5, accumulation=8) == 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", *slow("float32")])
def test_a_run_that_is_resumed_in_less_memory_ends_on_the_same_bits(train, kt_moe, squeeze, dtype):
    options = "--steps", 2, "--save-steps", 1, "--accumulation", 2, "--dropout", 0.1, "--dtype", dtype
    whole = train(*options, "--eval-fraction", 0, "--output", "whole")
    assert "2 of a step's 2 batches share a pass" in whole.out
    assert "checkpointed" not in whole.out
    shutil.copytree("whole", "resumed", ignore=shutil.ignore_patterns("adapter", "checkpoint-2"))

    squeeze(lambda demand: demand.least(2) - 1)
    assert "free some, and resume it then" in kt_moe("train", "--resume", "resumed").cause
    plans = {1: f"1 of {LAYERS} layers are checkpointed, and 1 of them keep", 2 * LAYERS: "layers are checkpointed\n"}
    for (level, plan), repeated in zip(plans.items(), (0, LAYERS), strict=True):
        shutil.copytree("resumed", folder := f"level-{level}")
        squeeze(room_for(merged=2, level=level))
        with kt_kernel.profile() as profile:
            assert plan in kt_moe("train", "--resume", folder).out
        assert profile.stages["forward.gate_up"].calls == 2 * LAYERS + repeated  # the step, and the check of the save
        assert_same_adapter(folder, "whole")


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("sft", "qwen3_moe"),
        *(pytest.param(kind, "qwen3_moe", marks=pytest.mark.slow) for kind in ("packing", "dpo", "dpo with logits")),
        *(pytest.param("packing", family, marks=pytest.mark.slow) for family in SPARSE),  # A pass is then one row.
    ],
)
def test_merged_batches_have_the_loss_and_the_gradient_of_separate_ones(
    train_on, sums, write, tmp_path, monkeypatch, kind, family
):
    """The balancing loss is large here, and the last batch of the epoch is short."""
    balancing = {"router_aux_loss_coef": 1.0, "output_router_logits": "logits" in kind}
    model = write_tiny_checkpoint(tmp_path / "model", family, **balancing, **SPARSE.get(family, {}))
    data = {"sft": [sums], "packing": [sums, "--packing", "--max-length", 48]}.get(kind, [write(PAIRS), "--dpo"])
    options = "--model", model, "--data", *data, "--batch-size", 3, "--accumulation", 7, "--eval-fraction", 0
    if family in SPARSE:
        monkeypatch.setattr(Planner, "wanted_merge", lambda *_: 4)
    outcome = train_on(*options, "--learning-rate", 1e-4, "--output", "merged")
    assert outcome.status == 0 and "batches share a pass" in outcome.out
    monkeypatch.setattr(Planner, "wanted_merge", lambda *_: 1)
    assert "share a pass" not in train_on(*options, "--learning-rate", 1e-4, "--output", "apart").out
    assert [json.loads(Path(run, "run.json").read_text())["merged"] > 1 for run in ("merged", "apart")] == [True, False]
    for merged, apart in zip(loss_table("merged"), loss_table("apart"), strict=True):
        assert (merged["tokens"], merged["epoch"]) == (apart["tokens"], apart["epoch"])
        assert float(merged["loss"]) == pytest.approx(float(apart["loss"]), rel=1e-3)
        assert float(merged["grad_norm"]) == pytest.approx(float(apart["grad_norm"]), rel=1e-2)
    assert adapter("merged").keys() == adapter("apart").keys()


def test_a_run_that_cannot_fit_is_told_the_options_that_would(train, squeeze, monkeypatch):
    monkeypatch.setattr(kt_kernel, "from_pretrained", None)
    squeeze(lambda demand: demand.least() - 1)
    assert re.search(
        r"needs [\d.]+ GB .* is available: .* --gradient-checkpointing$", train("--no-gradient-checkpointing").cause
    )
    assert train("--eval-fraction", 0).cause.endswith("it would fit with --batch-size 2 --accumulation 2")


def saved_by_layer(model, shape):
    """The bytes that autograd really saves in each layer."""
    layers, sizes = decoder_layers(model), []
    weights = {id(one.untyped_storage()) for one in model.parameters() if type(one) is torch.nn.Parameter}

    def note(tensor):
        if sizes and type(tensor) is torch.Tensor and id(storage := tensor.untyped_storage()) not in weights:
            sizes[-1].add(storage)
        return tensor.detach()

    for layer in layers:
        layer.register_forward_pre_hook(lambda *_: sizes.append(weakref.WeakSet()))
    layers[-1].register_forward_hook(lambda *_: sizes.append(weakref.WeakSet()))
    model.enable_input_require_grads()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cpu"):
        output = model.train()(input_ids=torch.randint(10, (shape.rows, shape.length)), use_cache=False)
    assert output.logits.grad_fn  # It keeps the graph, less the parts that nothing depends on.
    return [sum(storage.nbytes() for storage in layer) for layer in sizes[:-1]]


@pytest.mark.parametrize("family", [one if one == "qwen3_moe" else slow(one)[0] for one in FAMILIES])
def test_the_count_without_weights_is_what_the_loaded_model_saves(family, tmp_path):
    base, shape, settings = str(write_complete_checkpoint(tmp_path, family)), Shape(2, 96), Settings(threads=1)
    counted = count_activations(Sizes(base), settings, shape, torch.bfloat16)
    model = add_adapters(kt_kernel.from_pretrained(base, dtype=torch.bfloat16, threads=1), settings)
    assert sum(counted.kept) == pytest.approx(sum(saved_by_layer(model, shape)), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [("glm_moe_dsa", {}), ("deepseek_v32", {"index_topk": 256}), ("qwen4_moe_text", {}), ("deepseek_v4", {})],
)
def test_the_count_has_the_lists_of_keys_and_the_streams(family, options, tmp_path):
    base, shape = str(write_tiny_checkpoint(tmp_path, family, **SPARSE[family] | options)), Shape(2, 160)
    counted = count_activations(Sizes(base), settings := Settings(threads=1), shape, torch.bfloat16)
    model = add_adapters(kt_kernel.from_pretrained(base, dtype=torch.bfloat16, threads=1), settings)
    assert sum(counted.kept) == pytest.approx(sum(saved_by_layer(model, shape)), rel=0.1)


OTHER_OPTIONS = [
    {"method": "full"},
    {"method": "experts"},
    {"method": "experts+lora"},
    {"dense_kernels": False},
    {"dropout": 0.1, "rslora": True},
    {"skip_lora": True},
    {"target_modules": ["q_proj"]},
]
OTHER_FAMILIES = ["deepseek_v32", "granitemoehybrid", "jamba", "lfm2_moe", "qwen3_next"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [*(("qwen3_moe", one) for one in OTHER_OPTIONS), *((one, {}) for one in OTHER_FAMILIES)],
    ids=str,
)
def test_the_count_works_for_every_way_of_training_and_grows_with_the_batch(family, options, tmp_path):
    """Runs on tiny models do without this count, so nothing else would notice if it stopped a real one."""
    sizes, settings = Sizes(str(write_tiny_checkpoint(tmp_path, family))), Settings(threads=1, **options)
    for dtype in (torch.bfloat16, torch.float32):
        small, large = (count_activations(sizes, settings, Shape(rows, 32, True), dtype) for rows in (1, 4))
        assert 0 < sum(small.kept) < sum(large.kept)


@pytest.mark.slow
@pytest.mark.parametrize("family", SCANNED)
def test_the_count_knows_that_the_scan_keeps_less_than_stocks_recurrence(family, tmp_path):
    sizes = Sizes(str(write_tiny_checkpoint(tmp_path, family, **SCANNED[family])))
    ours, stock = (
        count_activations(sizes, Settings(threads=1, dense_kernels=kernels), Shape(2, 64, True), torch.bfloat16).kept[0]
        for kernels in (True, False)
    )
    assert 0 < ours < stock / 2


def planned_memory(*options):
    script = Path(__file__).parents[3] / "bench" / "planned_memory.py"
    ended = subprocess.run([sys.executable, script, *map(str, options)], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.slow
def test_the_planned_peak_is_within_a_tenth_of_the_measured_one():
    planned_memory("--families", "qwen3_moe", "--lengths", 512)


@pytest.mark.slow
def test_a_run_stays_within_its_budget_or_is_refused_at_the_start():
    table = planned_memory("--families", "gpt_oss", "--lengths", 512, "--memory", 0.8, 1.25)
    assert table.count("refused") == 1
