"""`from_pretrained`, `offload_experts`, saving a whole model, and the reader behind `weight_path`."""

import gc
import json
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hf_support import assert_same_logits, edit_json, edit_tensors, logits, offloaded, run_python
from tiny_models import EXPERTS, HIDDEN, INTERMEDIATE, tiny_config, tiny_model, write_tiny_checkpoint

import kt_kernel
from kt_kernel import _core
from kt_kernel.checkpoint._open import load_layer, open_local
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.models._options import Options
from kt_kernel.ops._packed import PackedExperts

EXPERT = "model.layers.1.mlp.experts.4.up_proj.weight"
ATTENTION = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def sharded_checkpoint(tmp_path):
    return write_tiny_checkpoint(tmp_path / "model", max_shard_size="100KB")


def shard_of(checkpoint, name):
    return checkpoint / json.loads((checkpoint / "model.safetensors.index.json").read_text())["weight_map"][name]


@pytest.mark.slow
def test_the_wrapper_reads_its_weight_path_without_importing_transformers(sharded_checkpoint):
    code = (
        "import kt_kernel, torch\n"
        f"layer = kt_kernel.KTMoEWrapper(1, {EXPERTS}, 2, {HIDDEN}, {INTERMEDIATE}, weight_path=sys.argv[1])\n"
        f"layer.load_weights(torch.arange({EXPERTS}))\n"
        "print({'transformers', 'peft'} & {*sys.modules})"
    )
    result = run_python(code, sharded_checkpoint)
    assert result.stdout.strip() == "set()", result.stderr


def test_a_loaded_model_looks_like_a_stock_one(sharded_checkpoint):
    transformers.GenerationConfig(do_sample=True, top_k=7).save_pretrained(sharded_checkpoint)
    model = kt_kernel.from_pretrained(sharded_checkpoint, attn_implementation="eager", router_aux_loss_coef=0.25)
    assert type(model) is transformers.Qwen3MoeForCausalLM
    assert model.name_or_path == model.config.name_or_path == str(sharded_checkpoint)
    assert (model.config._attn_implementation, model.config.router_aux_loss_coef) == ("eager", 0.25)
    assert model.generation_config.top_k == 7
    assert not model.training
    assert not getattr(model, "is_quantized", False)
    assert "quantization_config" not in model.config.to_dict()
    assert not any(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("stored", "asked"),
    [(torch.bfloat16, "auto"), (torch.float32, "auto"), (torch.bfloat16, "float32"), (torch.float16, "float32")],
)
def test_the_dtype_is_the_checkpoints_unless_one_is_asked_for(stored, asked, tmp_path):
    model = kt_kernel.from_pretrained(write_tiny_checkpoint(tmp_path, dtype=stored), dtype=asked)
    assert {parameter.dtype for parameter in model.parameters()} == {stored if asked == "auto" else torch.float32}
    assert (logits(model) - logits(tiny_model())).abs().median() < 0.02


def test_streaming_and_offloading_give_the_same_bits(sharded_checkpoint):
    assert torch.equal(logits(kt_kernel.from_pretrained(sharded_checkpoint, threads=2)), logits(offloaded()))


def test_threads_and_pools_reach_the_packed_experts(sharded_checkpoint):
    model = kt_kernel.from_pretrained(sharded_checkpoint, threads=3, pools=2)
    placements = [experts.packed.placement for experts in offloaded_modules(model).values()]
    assert [(placement.threads, placement.pools) for placement in placements] == [(3, 2)] * 2
    assert_same_logits(logits(model), logits(tiny_model()))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe", "gpt_oss"])
def test_experts_stacked_as_in_memory_are_read_and_saved_so(family, tmp_path):
    stock = tiny_model(family)
    stock.save_pretrained(tmp_path, save_original_format=False)
    assert_same_logits(logits(model := kt_kernel.from_pretrained(tmp_path)), logits(stock))
    model.save_pretrained(tmp_path / "again")
    assert open_local(tmp_path / "again").tensors.keys() == open_local(tmp_path).tensors.keys()


@pytest.mark.parametrize("intermediate", [INTERMEDIATE, HIDDEN, HIDDEN // 2])
def test_transposed_stacks_are_recognised_even_when_one_is_square(intermediate, tmp_path):
    write_tiny_checkpoint(tmp_path, "granitemoe", intermediate_size=intermediate)

    def transpose(tensors):
        tensors.update({name: tensor.mT.contiguous() for name, tensor in tensors.items() if tensor.dim() == 3})

    edit_tensors(tmp_path / "model.safetensors", transpose)
    expected = logits(tiny_model("granitemoe", intermediate_size=intermediate))
    assert_same_logits(logits(kt_kernel.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4"])
def test_the_text_model_of_a_multimodal_checkpoint_loads_as_in_transformers(family, tmp_path):
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(tiny_config(family)).save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model = kt_kernel.from_pretrained(tmp_path)
    assert type(model) is type(stock)
    for name, experts in offloaded_modules(model).items():
        assert torch.equal(experts.down_proj.unpack(), stock.get_parameter(f"{name}.down_proj").bfloat16().float())


def test_experts_of_layers_that_the_model_lacks_are_never_read(sharded_checkpoint, monkeypatch):
    read, names = StoredTensor.read, []
    monkeypatch.setattr(StoredTensor, "read", lambda self, *index: names.append(self.name) or read(self, *index))
    model = kt_kernel.from_pretrained(sharded_checkpoint, num_hidden_layers=1)
    assert list(offloaded_modules(model)) == ["model.layers.0.mlp.experts"]
    assert any(".layers.0." in name for name in names)
    assert not any(".layers.1." in name for name in names)


@pytest.mark.parametrize("name", [EXPERT, ATTENTION])
@pytest.mark.parametrize("fault", ["missing shard", "missing tensor", "truncated", "no header", "wrong shape"])
def test_a_broken_checkpoint_is_an_error_that_names_the_file_and_tensor(fault, name, sharded_checkpoint):
    shard = shard_of(sharded_checkpoint, name)
    if fault == "missing shard":
        shard.unlink()
    elif fault == "missing tensor":
        edit_tensors(shard, lambda tensors: tensors.pop(name))
    elif fault == "wrong shape":
        edit_tensors(shard, lambda tensors: tensors.update({name: tensors[name][1:].clone()}))
    else:
        shard.write_bytes(shard.read_bytes()[: -1 if fault == "truncated" else 20])
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(shard.name)) as error:
        kt_kernel.from_pretrained(sharded_checkpoint)
    if fault != "no header":
        assert (name if fault in ("missing tensor", "wrong shape") else ".weight") in str(error.value)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        (EXPERT, EXPERT),
        (ATTENTION, ATTENTION),
        ("layers.1.mlp.experts.5.", "model.layers.1.mlp.experts.5.gate_proj.weight"),
        ("layers.1.mlp.experts.", "model.layers.1.mlp.experts"),
    ],
)
def test_tensors_that_were_never_saved_do_not_become_random_weights(pattern, named, tmp_path):
    write_tiny_checkpoint(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda all: [all.pop(name) for name in list(all) if pattern in name])
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))} lacks .*{re.escape(named)}"):
        kt_kernel.from_pretrained(tmp_path)


def test_a_missing_bias_is_an_error(tmp_path):
    name = "model.layers.1.mlp.experts.down_proj_bias"
    edit_tensors(write_tiny_checkpoint(tmp_path, "gpt_oss") / "model.safetensors", lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"lacks {name}"):
        kt_kernel.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
@pytest.mark.parametrize("count", [EXPERTS - 1, EXPERTS + 1])
def test_a_config_with_another_number_of_experts_is_an_error(family, count, tmp_path):
    edit_json(write_tiny_checkpoint(tmp_path, family) / "config.json", num_local_experts=count)
    with pytest.raises(ValueError, match=r"layers\.0\..*experts"):
        kt_kernel.from_pretrained(tmp_path)


def test_a_model_larger_than_free_memory_is_refused_before_any_weight_is_read(sharded_checkpoint, monkeypatch):
    monkeypatch.setattr(_core, "available_memory", lambda: 100_000)
    monkeypatch.setattr(StoredTensor, "read", lambda *_: pytest.fail("a weight was read"))
    monkeypatch.setattr(Options, "allocate", lambda *_: pytest.fail("memory was reserved"))
    stock = tiny_model()
    needed = sum(p.numel() * (2 if ".experts." in name else 4) for name, p in stock.named_parameters())
    with pytest.raises(MemoryError, match=f"needs {needed / 1e9:.3g} GB.* 0.0001 GB is available"):
        kt_kernel.from_pretrained(sharded_checkpoint)
    monkeypatch.setattr(_core, "available_memory", lambda: 1000)
    with pytest.raises(MemoryError, match=r"model\.layers\.0\.mlp\.experts needs"):
        kt_kernel.offload_experts(stock)


def test_a_dropped_model_gives_its_memory_back_before_the_next_is_refused(sharded_checkpoint, monkeypatch):
    gc.disable()
    try:
        first = weakref.ref(kt_kernel.from_pretrained(sharded_checkpoint).model.layers[0].mlp.experts.packed)
        _core.empty([2**20], [], "float32")
        is_full = lambda: first() is not None or _core.recycled_memory()["cached"] > 0  # noqa: E731
        monkeypatch.setattr(_core, "available_memory", lambda: 0 if is_full() else 2**40)
        assert is_full()
        kt_kernel.from_pretrained(sharded_checkpoint)
        assert first() is None
    finally:
        gc.enable()


def test_a_missing_folder_is_not_taken_for_a_name_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        kt_kernel.from_pretrained(tmp_path / "absent")


def test_counts_may_be_numpy_integers(sharded_checkpoint):
    model = kt_kernel.from_pretrained(sharded_checkpoint, threads=np.int64(3), pools=np.int32(2))
    placement = model.model.layers[0].mlp.experts.packed.placement
    assert json.dumps([placement.threads, placement.pools]) == "[3, 2]"


@pytest.mark.slow
def test_loading_peaks_near_the_final_memory_and_leaves_no_file_mapped():
    script = Path(__file__).parents[3] / "bench" / "loading_memory.py"
    output = subprocess.run([sys.executable, script, "--gigabytes", "1"], capture_output=True, text=True, check=True)
    result = json.loads(output.stdout)
    assert result["experts_gb"] < result["final_gb"] < 1.3 * result["experts_gb"]
    assert result["peak_over_final"] < 1.1
    assert result["mapped_files"] == 0


def test_offloading_drops_each_layers_weights_before_it_packs_the_next(monkeypatch):
    model = tiny_model()
    originals = [weakref.ref(layer.mlp.experts.gate_up_proj) for layer in model.model.layers]
    allocate, alive = Options.allocate, []

    def count_and_allocate(*arguments):
        alive.append(sum(original() is not None for original in originals))
        return allocate(*arguments)

    monkeypatch.setattr(Options, "allocate", count_and_allocate)
    gc.disable()
    try:
        kt_kernel.offload_experts(model)
    finally:
        gc.enable()
    assert alive == [2, 1]
    assert [original() for original in originals] == [None, None]


def test_tied_experts_are_packed_once_and_saved_once(tmp_path):
    model = kt_kernel.offload_experts(tiny_model("diffusion_gemma"))
    model.save_pretrained(tmp_path)
    for each in (model, kt_kernel.from_pretrained(tmp_path)):
        modules = offloaded_modules(each).values()
        assert len({id(experts.packed) for experts in modules}) == len(modules) / 2


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "ernie4_5_vl_moe"])
def test_saving_an_offloaded_model_over_an_older_save_writes_the_stock_tensors(family, tmp_path):
    write_tiny_checkpoint(tmp_path, family, seed=1)
    offloaded(family).save_pretrained(tmp_path)
    expected = tiny_model(family)
    actual = type(expected).from_pretrained(tmp_path)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "fp7"}, "weights must be one of"),
        ({"threads": -1}, "threads must be"),
        ({"pools": 1.5}, "pools must be"),
        ({"ignore_mismatched_sizes": True}, "does not take ignore_mismatched_sizes"),
        ({"dtype": "single"}, "dtype must be"),
        ({"treads": 2}, "treads"),
    ],
)
def test_a_bad_option_is_named(options, message, sharded_checkpoint):
    with pytest.raises((ValueError, TypeError), match=message):
        kt_kernel.from_pretrained(sharded_checkpoint, **options)


def test_offloading_twice_or_without_weights_is_an_error():
    with pytest.raises(ValueError, match="offloaded already"):
        kt_kernel.offload_experts(offloaded())
    with pytest.raises(ValueError, match="not in memory"):
        kt_kernel.offload_experts(tiny_model().to("meta"))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "llama4_text", "gpt_oss", "inkling_text"])
def test_one_layer_is_read_into_the_slots_asked_for(family, tmp_path):
    write_tiny_checkpoint(tmp_path, family, max_shard_size="100KB")
    expected = list(offloaded_modules(offloaded(family)).values())[1].packed
    order = [5, 0, 3, 3]
    experts = PackedExperts(4, HIDDEN, INTERMEDIATE, activation=expected.activation, has_bias=expected.has_bias)
    load_layer(experts, tmp_path, 1, order)
    for slot, source in enumerate(order):
        for projection in experts.projections:
            assert torch.equal(experts.unpack(slot, projection), expected.unpack(source, projection))
            if expected.has_bias:
                assert torch.equal(experts.unpack_bias(slot, projection), expected.unpack_bias(source, projection))


@pytest.mark.parametrize(
    ("family", "layer", "source", "hidden", "message"),
    [
        ("qwen3_moe", 10, 0, HIDDEN, "no routed experts in layer 10"),
        ("qwen3_moe", 1, 6, HIDDEN, r"lacks model\.layers\.1\.mlp\.experts\.6\.gate_proj\.weight"),
        ("granitemoe", 1, -1, HIDDEN, "no expert -1"),
        ("qwen3_moe", 1, 0, 64, r"has the shape \[20, 48\], not \[20, 64\]"),
        ("gpt_oss", 1, 0, HIDDEN, "is a bias, and this layer has none"),
    ],
)
def test_a_layer_that_does_not_fit_is_an_error(family, layer, source, hidden, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_layer(PackedExperts(1, hidden, INTERMEDIATE), write_tiny_checkpoint(tmp_path, family), layer, [source])
