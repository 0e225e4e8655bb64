"""What a load gives without options: its dtype, the adapter among its files, and its threads."""

import shutil

import peft
import pytest
import torch
from hf_support import (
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
from tiny_models import tiny_model, write_tiny_checkpoint
from transformers import AutoModelForCausalLM, GenerationConfig

import kt_kernel
from kt_kernel import _core


def load(folder, **options):
    return kt_kernel.from_pretrained(folder, threads=1, **options)


@pytest.mark.parametrize("says", ["float16", None])
def test_a_float16_checkpoint_runs_on_the_bf16_kernels(tmp_path, says):
    edit_json(write_tiny_checkpoint(tmp_path, dtype=torch.float16) / "config.json", dtype=says)
    for model in (load(tmp_path), load(tmp_path, dtype="auto")):
        assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
        assert torch.equal(logits(model), logits(load(tmp_path, dtype="bfloat16")))


def test_float16_that_is_asked_for_is_given_with_its_cost(tmp_path):
    with pytest.warns(UserWarning, match="float16.*bfloat16"):
        assert load(write_tiny_checkpoint(tmp_path), dtype="float16").dtype == torch.float16
    with pytest.warns(UserWarning, match="float16.*bfloat16"):
        assert offloaded(dtype=torch.float16).dtype == torch.float16


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model with trained experts and an adapter, and the folder in which we save both."""
    model = kt_kernel.train_experts(adapted(), [0], dtype=torch.float32)
    with torch.no_grad():
        model.get_base_model().model.layers[0].mlp.experts.get_base_layer().down_proj.mul_(-1)
    model.save_pretrained(folder := tmp_path_factory.mktemp("both"))
    return logits(model), folder


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_base_and_its_adapter_both_load_as_in_stock(saved):
    expected, folder = saved
    stock, model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"), load(folder)
    assert type(model) is type(stock)
    assert model.active_adapters() == stock.active_adapters()
    assert_same_logits(logits(model), expected)
    assert_same_logits(logits(model), logits(stock))
    for each in (model, stock):
        each.disable_adapters()
    assert_same_logits(logits(model), logits(stock))
    assert_other_logits(logits(model), expected)


def test_a_copy_of_a_base_and_its_adapter_merges_with_its_own_base(saved, tmp_path):
    expected, folder = saved
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "adapter_config.json", base_model_name_or_path=str(write_tiny_checkpoint(tmp_path / "other")))
    kt_kernel.merge_checkpoint(copy, tmp_path / "merged")
    for each in (copy, tmp_path / "merged"):
        assert_same_logits(logits(load(each)), expected)


def test_an_adapter_with_only_its_bases_config_beside_it_loads_the_base_that_it_names(tmp_path):
    """Axolotl saves adapters so."""
    (model := adapted()).save_pretrained(folder := tmp_path / "adapter")
    model.config.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(write_tiny_checkpoint(tmp_path / "base")))
    assert_same_logits(logits(load(folder)), logits(model))


@pytest.mark.parametrize("add", [kt_kernel.load_adapter, peft.PeftModel.from_pretrained])
def test_an_adapter_that_is_then_loaded_takes_its_place(saved, tmp_path, add):
    expected, folder = saved
    assert_same_logits(logits(add(load(folder), folder)), expected)
    randomise_adapters(adapted(r=5), seed=3).save_pretrained(tmp_path)
    base = shutil.copytree(folder, tmp_path / "base", ignore=shutil.ignore_patterns("adapter_*"))
    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    assert_same_logits(logits(add(load(folder), tmp_path)), logits(stock))


@pytest.mark.slow
def test_after_enable_transformers_loads_the_same(saved, tmp_path):
    expected, folder = saved
    half = write_tiny_checkpoint(tmp_path / "half", dtype=torch.float16)
    model = randomise_adapters(kt_kernel.get_peft_model(load(write_tiny_checkpoint(tmp_path / "base")), lora_config()))
    model.save_pretrained(tmp_path / "adapter")
    edit_json(write_tiny_checkpoint(tmp_path / "huge", "qwen3_next") / "config.json", num_hidden_layers=10**9)
    code = """
import kt_kernel, pytest, torch, transformers
from hf_support import logits
kt_kernel.enable(threads=1)
both, adapter, half, huge, results = sys.argv[1:]
found = []
for loader in (transformers.AutoModelForCausalLM, transformers.Qwen3MoeForCausalLM):
    models = [loader.from_pretrained(name) for name in (both, adapter, half)]
    assert all("PackedLinearExperts" in str(model) for model in models)
    assert models[2].dtype == torch.bfloat16
    found.append([logits(model) for model in models[:2]])
    with pytest.raises(ValueError, match="config.json.*num_hidden_layers"):
        loader.from_pretrained(huge)
torch.save(found, results)
"""
    done = run_python(code, folder, tmp_path / "adapter", half, tmp_path / "huge", tmp_path / "logits.pt")
    assert done.returncode == 0, done.stderr
    for both, adapter in torch.load(tmp_path / "logits.pt", weights_only=False):
        assert_same_logits(both, expected)
        assert_same_logits(adapter, logits(model))


def test_load_adapter_takes_stocks_arguments(tmp_path):
    (source := adapted()).to(torch.bfloat16).save_pretrained(tmp_path / "inside")
    options = {"subfolder": "inside", "autocast_adapter_dtype": False, "low_cpu_mem_usage": True, "torch_device": "cpu"}
    model = kt_kernel.load_adapter(offloaded(dtype=torch.bfloat16), tmp_path, True, adapter_name="a", **options)
    assert model.active_adapters == ["a"]
    assert {each.dtype for each in model.parameters() if each.requires_grad} == {torch.bfloat16}
    found, expected = peft.get_peft_model_state_dict(model, adapter_name="a"), peft.get_peft_model_state_dict(source)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("add", [kt_kernel.load_adapter, peft.PeftModel.from_pretrained])
def test_stocks_arguments_work_by_position_and_by_name(tmp_path, add):
    (source := adapted()).save_pretrained(tmp_path)
    for trainable in ([], [True]):
        model = add(offloaded(), tmp_path, "mine", *trainable)
        assert (model.active_adapters, model.peft_config["mine"].inference_mode) == (["mine"], not trainable)

    def rename(tensors):
        tensors |= {name.replace(".self_attn.", ".old."): tensors.pop(name) for name in [*tensors]}

    (tmp_path / "kt_moe.json").unlink()
    edit_tensors(tmp_path / "adapter_model.safetensors", rename)
    ignored = {"torch_dtype": torch.float16, "trust_remote_code": True}
    model = add(offloaded(), model_id=tmp_path, key_mapping={r"\.old\.": ".self_attn."}, **ignored)
    assert torch.equal(logits(model), logits(source))


def test_an_adapters_stop_tokens_join_those_of_its_base(tmp_path):
    adapted().save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=[9, 2]).save_pretrained(tmp_path)
    assert kt_kernel.load_adapter(offloaded(), tmp_path).generation_config.eos_token_id == [2, 9]


STARTS = {
    "offload_experts": lambda saved, folder: kt_kernel.offload_experts(tiny_model()),
    "KTMoEWrapper": lambda saved, folder: kt_kernel.KTMoEWrapper(0, 2, 1, 8, 8),
    "merge_checkpoint": lambda saved, folder: kt_kernel.merge_checkpoint(saved, folder),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(
    ("quota", "variable", "before", "after"), [(2.0, "", 8, 2), (2.0, "", 1, 1), (2.0, "8", 8, 8), (None, "", 8, 8)]
)
def test_under_a_cpu_quota_pytorch_gets_the_kernels_count(
    monkeypatch, saved, tmp_path, start, quota, variable, before, after
):
    machine = _core.describe_machine(2, 1) | {"cpu_quota": quota}
    monkeypatch.setattr(_core, "describe_machine", lambda *_: machine)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    counts = [before]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    STARTS[start](saved[1], tmp_path)
    assert counts[-1] == after
