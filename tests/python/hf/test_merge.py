"""`merge_checkpoint`. Stock transformers reads the result, and the reference is the adapter on the unmerged model."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from hf_support import (
    assert_other_logits,
    assert_same_logits,
    edit_json,
    edit_tensors,
    logits,
    lora_config,
    randomise_adapters,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from published import write_published
from quantised_checkpoints import compressed, fp8_blocks, gpt_oss_mxfp4, write_quantised
from safetensors.torch import load_file
from tiny_gguf import write_gguf
from tiny_models import VOCABULARY, tiny_tokenizer, write_tiny_checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

import kt_kernel
from kt_kernel.checkpoint._open import open_local
from kt_kernel.checkpoint._shard_writer import Pending, write_shards
from kt_kernel.checkpoint._shards import StoredTensor

load = partial(kt_kernel.from_pretrained, threads=1, dtype=torch.float32)


def save_adapter(base, folder, **settings):
    """Everything that it trains is changed. Returns its logits."""
    model = randomise_adapters(kt_kernel.get_peft_model(base, lora_config(**settings)))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_" not in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return logits(model)


def merged_logits(adapter, **options):
    kt_kernel.merge_checkpoint(adapter, folder := adapter.with_name("merged"), **options)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return logits(model)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture
def adapter(checkpoint, tmp_path):
    save_adapter(load(checkpoint), tmp_path / "adapter")
    return tmp_path / "adapter"


TIED = {"tie_word_embeddings": True}
CASES = {
    "all-linear with rsLoRA": (
        "deepseek_v3",
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 2},
    ),
    "one half, and the router": ("mixtral", {}, {"target_modules": ["w3", "gate"], "lora_alpha": 3}),
    "a multimodal checkpoint": ("qwen3_5_moe", {}, {"target_modules": "all-linear", "lora_alpha": 3}),
    "whole modules": ("qwen3_moe", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ("gpt_oss", {}, {"bias": "lora_only"}),
    "a tied embedding": ("granitemoe", TIED, {"target_modules": ["embed_tokens", "experts"]}),
    "a tied head": ("qwen3_moe", TIED, {"target_modules": ["lm_head"]}),
    "some tokens": ("qwen3_moe", TIED, {"trainable_token_indices": list(range(3, 200, 2))}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_merged_checkpoint_gives_the_adapters_logits(case, tmp_path):
    family, sizes, settings = CASES[case]
    checkpoint = write_published(tmp_path / "base", family, **sizes)
    before = logits(base := load(checkpoint))
    expected = save_adapter(base, tmp_path / "adapter", **settings)
    assert_other_logits(expected, before)
    assert_same_logits(merged_logits(tmp_path / "adapter"), expected)
    names, merged = (set(open_local(folder).tensors) for folder in (checkpoint, tmp_path / "merged"))
    assert merged == names | ({"lm_head.weight"} if sizes else set())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_new_tokens_come_along_with_their_tokenizer(checkpoint, tmp_path):
    base, tokenizer = load(checkpoint), tiny_tokenizer()
    base.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    expected = save_adapter(base, tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.add_tokens(["<berth>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_same_logits(merged_logits(tmp_path / "adapter"), expected)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").tokenize("<berth>") == ["<berth>"]


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        (fp8_blocks((32, 32)), {}),
        (compressed("pack-quantized", num_bits=4, group_size=16), {}),
        (gpt_oss_mxfp4(), {"family": "gpt_oss", "hidden_size": 96, "intermediate_size": 160, "num_local_experts": 3}),
    ],
)
def test_a_quantised_base_gives_a_plain_checkpoint(layout, sizes, tmp_path):
    quantised, decoded = write_quantised(tmp_path, layout, **sizes)
    save_adapter(load(quantised), tmp_path / "adapter")
    kt_kernel.merge_checkpoint(tmp_path / "adapter", tmp_path / "merged")
    stock = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    expected = PeftModel.from_pretrained(stock(decoded), tmp_path / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(stock(tmp_path / "merged").state_dict(), expected, rtol=2**-7, atol=2**-8)
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    ours, plain = (open_local(folder).tensors for folder in (tmp_path / "merged", decoded))
    assert {n: (t.dtype, t.shape) for n, t in ours.items()} == {n: (t.dtype, t.shape) for n, t in plain.items()}


def test_a_gguf_base_gives_a_checkpoint_with_its_config_and_tokenizer(tmp_path):
    stock = write_gguf(tmp_path / "tiny.gguf")
    save_adapter(load(tmp_path / "tiny.gguf"), tmp_path / "adapter")
    kt_kernel.merge_checkpoint(tmp_path / "adapter", tmp_path / "merged")
    expected = PeftModel.from_pretrained(stock, tmp_path / "adapter").merge_and_unload()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.float32)
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=2**-7, atol=2**-8)
    assert merged.config.rope_parameters == expected.config.rope_parameters
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").tokenize("its") == ["it", "s"]


def test_what_the_adapter_leaves_alone_keeps_its_bytes_even_if_transformers_has_no_use_for_it(
    checkpoint, adapter, tmp_path
):
    base = shutil.copytree(checkpoint, tmp_path / "moved")
    extra = {"mtp.fc.weight": torch.randn(3, 5).half(), "mtp.fc.bias": torch.zeros(3), "mtp.count": torch.tensor(7)}
    edit_tensors(base / "model.safetensors", lambda tensors: tensors.update(extra))
    (base / "LICENSE").write_text("terms")
    kt_kernel.merge_checkpoint(adapter, tmp_path / "merged", base=base)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "merged"))
    assert {name: tensor.dtype for name, tensor in after.items()} == {n: t.dtype for n, t in before.items()}
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if ".experts." in name or "q_proj" in name}
    assert {file.name for file in (tmp_path / "merged").iterdir()} == {file.name for file in base.iterdir()}


def test_no_stack_of_experts_is_read_whole(tmp_path, monkeypatch):
    checkpoint = write_tiny_checkpoint(tmp_path / "base", "gpt_oss")
    save_adapter(load(checkpoint), tmp_path / "adapter")
    dimensions, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda *given: dimensions.append((one := read(*given)).dim()) or one)
    kt_kernel.merge_checkpoint(tmp_path / "adapter", tmp_path / "merged")
    assert max(dimensions) == 2


def spoil(adapter, change):
    (adapter / "kt_moe.json").unlink()
    edit_tensors(adapter / "adapter_model.safetensors", change)


Q_PROJ = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
FAULTS = {
    "lacks model.layers.1.self_attn.q_proj.lora_B": lambda folder: spoil(folder, lambda t: t.pop(Q_PROJ)),
    "q_proj.lora_B.weight in .* not finite": lambda folder: spoil(folder, lambda t: t[Q_PROJ].fill_(torch.nan)),
    "q_proj.lora_B.weight in .* has the shape": lambda f: spoil(f, lambda t: t.update({Q_PROJ: t[Q_PROJ][1:]})),
    "stray in .* has no place": lambda folder: spoil(folder, lambda t: t.update(stray=torch.ones(2))),
    "does not say which model": lambda f: edit_json(f / "adapter_config.json", base_model_name_or_path=None),
    "no longer there": lambda f: edit_json(f / "adapter_config.json", base_model_name_or_path=str(f / "gone")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_broken_adapter_is_refused_and_nothing_is_written(adapter, tmp_path, cause):
    FAULTS[cause](adapter)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        kt_kernel.merge_checkpoint(adapter, tmp_path / "merged")
    assert list(tmp_path.iterdir()) == [adapter]


def test_a_used_folder_a_small_disk_and_dora_are_refused(checkpoint, adapter, tmp_path, monkeypatch):
    for used in (checkpoint, adapter, checkpoint / "config.json"):
        with pytest.raises(FileExistsError, match="exists already"):
            kt_kernel.merge_checkpoint(adapter, used)
    save_adapter(load(checkpoint), tmp_path / "dora", target_modules=["q_proj"], use_dora=True)
    with pytest.raises(ValueError, match="use_dora"):
        kt_kernel.merge_checkpoint(tmp_path / "dora", tmp_path / "merged")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="1e-06 GB free"):
        kt_kernel.merge_checkpoint(adapter, tmp_path / "merged")


SHAPES = st.lists(st.integers(0, 5), max_size=3).map(tuple)
DTYPES = st.sampled_from([torch.bfloat16, torch.float32, torch.uint8, torch.int64])


@settings(max_examples=30)
@given(st.lists(st.tuples(SHAPES, DTYPES), min_size=1, max_size=6), st.integers(1, 400), st.integers(1, 9))
def test_safetensors_reads_back_whatever_is_written_in_pieces(tmp_path_factory, kinds, limit, piece):
    folder = tmp_path_factory.mktemp("shards")
    tensors = {f"t{i}": torch.arange(math.prod(shape)).view(shape).to(dtype) for i, (shape, dtype) in enumerate(kinds)}
    pending = [Pending(n, t.dtype, (*t.shape,), partial(t.flatten().split, piece)) for n, t in tensors.items()]
    write_shards(folder, pending, limit)
    shards = [load_file(file) for file in folder.glob("*.safetensors")]
    torch.testing.assert_close({name: t for shard in shards for name, t in shard.items()}, tensors, rtol=0, atol=0)
    assert all(len(shard) == 1 or sum(t.nbytes for t in shard.values()) <= limit for shard in shards)
    assert open_local(folder).tensors.keys() == tensors.keys()
