"""The dense linear layers are part of the cache, and give the same bits whether or not they stay in memory."""

import gc
import os
import pickle
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from dense_support import BF16, TOKENS
from hf_support import randomise_adapters
from peft import LoraConfig
from quantised_checkpoints import fp8_blocks, write_quantised
from tiny_gguf import write_gguf
from tiny_models import SPARSE, write_tiny_checkpoint

import kt_kernel
from kt_kernel.checkpoint import _linear
from kt_kernel.models._dense_weights import CachedBytes
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.models.dense import _quantising
from kt_kernel.train._activations import Activations
from kt_kernel.train._footprint import Sizes
from kt_kernel.train._plan import Demand
from kt_kernel.train._settings import Settings
from kt_kernel.weights import _residence
from kt_kernel.weights._cache import Shelf, weight_cache
from kt_kernel.weights._linear import packed_linear_of

SIZES = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 4}
GB = 10**9
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("bf16"), dtype=BF16, **SIZES)


def load(path, streams):
    if streams:
        weight_cache.limit(0)
    return kt_kernel.from_pretrained(path, threads=2, dtype=BF16)


def adapted(model, **settings):
    torch.manual_seed(0)
    return kt_kernel.get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "o_proj"], **settings))


def step(model):
    model.zero_grad()
    (loss := model(TOKENS, labels=TOKENS, use_cache=False).loss).backward()
    return torch.cat([loss.view(1), *(one.grad.flatten() for one in model.parameters() if one.grad is not None)])


def residences(model, part="q_proj"):
    weights = (packed_linear_of(one) for name, one in model.named_parameters() if part in name)
    return [packed.handle.residence for packed in weights if packed]


def written(kind, folder):
    if kind == "float32":
        return write_tiny_checkpoint(folder, "qwen2_moe", hidden_size=128, shared_expert_intermediate_size=64)
    if kind == "fp8":
        return write_quantised(folder, fp8_blocks((32, 32)), **SIZES)[0]
    types = {"token_embd": "Q4_K", "output": "Q6_K", "attn_q": "Q4_K", "attn_k": "NVFP4", "attn_v": "F16"}
    write_gguf(folder / "a.gguf", 2 * [3 * ["Q4_0"]], dense=types, head_dim=32, split_max_tensors=10)
    return min(folder.glob("*.gguf"))


@pytest.mark.parametrize("kind", ["bf16", pytest.param("float32", marks=pytest.mark.slow), "fp8", "split gguf"])
def test_streamed_and_resident_layers_give_the_same_bits(kind, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(_residence, "SLOTS", 1)  # Some of these models have only two layers.
    monkeypatch.setattr(_linear, "READ_BYTES", 10_000)
    path = folder if kind == "bf16" else written(kind, tmp_path)
    streamed, resident = (randomise_adapters(adapted(load(path, streams))) for streams in (True, False))
    wanted = step(resident)
    assert torch.equal(step(streamed), wanted)
    streamed.train().gradient_checkpointing_enable()
    assert torch.equal(step(streamed), wanted)
    for part in ("q_proj", "v_proj"):
        assert [one.has_memory for one in residences(streamed, part)].count(True) == 1
    assert all(one.stays for one in residences(resident))
    assert bool(residences(resident)) == (kind in ("fp8", "split gguf"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "kimi_linear", "nemotron_h", *SPARSE])
def test_no_family_takes_another_way_for_layers_that_are_streamed(family, tmp_path, monkeypatch):
    monkeypatch.setattr(_quantising, "_LEAST_FEATURES", 1)  # At their real sizes, the narrow layers are streamed too.
    write_tiny_checkpoint(tmp_path, family, dtype=BF16, **SPARSE.get(family, {}))
    config = LoraConfig(r=4, target_modules="all-linear", exclude_modules=["out_proj", "o_a_proj"])
    models = [load(tmp_path, streams) for streams in (True, False)]
    assert residences(models[0], "") and not residences(models[1], "")
    results = []
    for model in models:
        torch.manual_seed(0)
        results.append(step(randomise_adapters(kt_kernel.get_peft_model(model, config))))
    assert torch.equal(*results)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_streamed_layers_are_adapted_pickled_and_merged_as_resident_ones_are(folder, settings):
    streamed, resident = (randomise_adapters(adapted(load(folder, streams), **settings)) for streams in (True, False))
    assert torch.equal(step(streamed), step(resident))
    assert torch.equal(step(pickle.loads(pickle.dumps(streamed))), step(resident))
    found, wanted = (model.merge_and_unload().state_dict() for model in (streamed, resident))
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


def test_a_streamed_layer_that_is_trained_leaves_the_cache(folder):
    streamed, resident = load(folder, True), load(folder, False)
    for experts in (*offloaded_modules(streamed).values(), *offloaded_modules(resident).values()):
        experts.requires_grad_(False)
    residence = weakref.ref(residences(streamed)[1])
    assert torch.equal(step(streamed), step(resident)) and streamed.get_parameter(QUERY).grad is not None
    gc.collect()
    assert residence() is None


def test_a_model_needs_room_only_for_the_slots_of_its_linear_layers(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(Shelf, "require", lambda _, needed, what: asked.append(needed))
    layer = load(folder, False).model.layers[0].self_attn
    kt_kernel.from_pretrained(folder, threads=2, dense_kernels=False, dtype=BF16)
    assert asked[1] - asked[0] == 2 * sum(one.nbytes for one in layer.parameters() if one.dim() == 2)


def test_a_plan_keeps_the_linear_layers_before_the_experts_and_streams_them_if_it_must(folder):
    footprint = Sizes(str(folder)).footprint(Settings(), BF16, {})
    layer = sum(one.nbytes for one in residences(load(folder, True), "layers.0.self_attn"))
    assert footprint.linear == (4 * layer, 2 * layer)
    footprint = replace(footprint, frozen=[GB] * 10, fixed=0, gradients=0, saving=0, linear=CachedBytes(5 * GB, GB))
    demand = Demand(footprint, Activations([0] * 10, [0] * 10, 0, 0), 0, 1000, 0, range(1))
    assert demand.least() == demand.streaming + GB and demand.within(demand.least() - 1, 1, 0) is None
    plans = [demand.within(demand.streaming + room * GB, 1, 0) for room in (1, 3, 6.5, 13)]
    assert [(plan.resident / GB, plan.streamed / GB) for plan in plans] == [(0, 15), (2, 13), (6, 9), (15, 0)]


def test_a_streamed_layer_whose_file_has_changed_is_an_error(folder, tmp_path):
    model = adapted(load(shutil.copytree(folder, tmp_path / "base"), True))
    step(model)
    os.truncate(tmp_path / "base/model.safetensors", 1000)
    with pytest.raises(ValueError, match=r"model\.safetensors has changed"):
        for layer in model.get_base_model().model.layers:
            layer.self_attn.k_proj(torch.ones(3, 128, dtype=BF16))
