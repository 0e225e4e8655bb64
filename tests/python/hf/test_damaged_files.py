"""Checkpoints and adapters that are not as they were written."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import xxhash
from hf_support import adapted, assert_same_logits, edit_json, edit_tensors, in_stock_peft, logits, offloaded
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tiny_gguf import write_gguf
from tiny_models import tiny_model, write_tiny_checkpoint

import kt_kernel
from kt_kernel.checkpoint._shards import tensors_of
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.models._small_files import load_tokenizer

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    write_tiny_checkpoint(root / "single")
    write_tiny_checkpoint(root / "sharded", max_shard_size="100KB")
    adapted(lora_dropout=0.25).save_pretrained(root / "adapter")
    edit_json(root / "adapter" / "adapter_config.json", base_model_name_or_path=str(root / "single"))
    return root


@pytest.fixture
def copy(sound, tmp_path):
    return lambda name: shutil.copytree(sound / name, tmp_path / name)


def load(folder, **options):
    return kt_kernel.from_pretrained(folder, threads=1, **options)


def header_length_off_by(change):
    def damage(data):
        length = int.from_bytes(data[:8], "little")
        # With spaces at its end, the header still reads when it is cut short.
        return (length + 8 + change).to_bytes(8, "little") + data[8 : 8 + length] + b" " * 8 + data[8 + length :]

    return damage


DAMAGE = {
    "a header length that is too small": header_length_off_by(-2),
    "a header length that is too large": header_length_off_by(2),
    "a download after its own first half": lambda data: data[: len(data) // 2] + data,
    "a byte more": lambda data: data + b"\0",
    "a byte less": lambda data: data[:-1],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["single", "sharded", "adapter"])
def test_tensors_must_cover_their_file(copy, kind, damage):
    file = sorted((folder := copy(kind)).glob("*.safetensors"))[-1]
    (folder / "kt_moe.json").unlink(missing_ok=True)
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    with pytest.raises(ValueError, match=rf"{file} is (damaged|truncated)"):
        load(folder)


_NUMBERS = st.sampled_from([-4, 0, 2, 4, 6, 8, 12, 4.0, "4"])
_ENTRIES = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["F32", "BF16"]),
        "shape": st.lists(st.sampled_from([-1, 0, 1, 2]), max_size=2),
        "data_offsets": st.tuples(_NUMBERS, _NUMBERS),
    }
)
_SOUND = {
    "a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
    "b": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [4, 12]},
}


@settings(max_examples=300)
@given(name=st.sampled_from("abc"), entry=_ENTRIES, kept=st.sets(st.sampled_from([*_SOUND["a"]])))
def test_a_header_is_accepted_if_and_only_if_safetensors_accepts_it(tmp_path, name, entry, kept):
    header = json.dumps(_SOUND | {name: entry | {key: _SOUND.get(name, entry)[key] for key in kept}}).encode()
    (file := tmp_path / "some.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(12))
    try:
        safe_open(file, "pt")
    except SafetensorError:
        with pytest.raises(ValueError, match=str(file)):
            tensors_of(file)
    else:
        assert tensors_of(file).keys() == {*_SOUND, name}


@pytest.mark.parametrize(
    "change",
    [
        {"num_hidden_layers": 1_000_000_000},
        {"num_hidden_layers": 1e9},
        {"num_hidden_layers": 0},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": "two"},
        {"text_config": {"num_hidden_layers": 1_000_000_000}},
        {"num_local_experts": 10**9, "num_experts": 10**9},
        {"num_experts_per_tok": 7},
        {"num_experts_per_tok": 0},
        {"num_attention_heads": 0},
        {"hidden_size": -48},
        {"hidden_size": 10**18},
        {"hidden_size": None},
        {"hidden_act": "unheard of"},
        {"rms_norm_eps": float("nan")},
        {"dtype": "float17"},
        {"model_type": "unheard of"},
        {"model_type": ["qwen3_moe"]},
        {"quantization_config": "fp8"},
        b"",
        b"[]",
        b'{"model_type": "qwen3_moe"',
        b"\xff\x00\xfe",
        b"[" * 100_000,
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_damaged_config_is_named(copy, change):
    file = copy("single") / "config.json"
    file.write_bytes(change) if isinstance(change, bytes) else edit_json(file, **change)
    with pytest.raises(ValueError, match=str(file)):
        load(file.parent)


def test_the_first_layers_alone_load_when_they_are_asked_for(sound):
    assert len(load(sound / "single", num_hidden_layers=1).model.layers) == 1


@pytest.mark.parametrize(
    "weight_map", [{}, [], None, {"a": 1}, {"a": None}, {"a": "../single/model.safetensors"}, {"a": "/"}, {"a": "\0"}]
)
def test_a_damaged_index_is_named(copy, weight_map):
    edit_json(file := copy("sharded") / "model.safetensors.index.json", weight_map=weight_map)
    with pytest.raises(ValueError, match=str(file)):
        load(file.parent)


def test_the_index_decides_between_two_shards_that_hold_a_tensor(copy):
    folder = copy("sharded")
    first, *_, last = sorted(folder.glob("*.safetensors"))
    name, values = next(iter(load_file(first).items()))
    edit_tensors(last, lambda tensors: tensors.update({name: values + 1}))
    assert_same_logits(logits(load(folder)), logits(tiny_model()))


def test_damaged_generation_settings_are_not_passed_over(copy):
    (file := copy("single") / "generation_config.json").write_text('{"eos_token_id": [2,')
    with pytest.raises(ValueError, match=str(file)):
        load(file.parent)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
def test_a_tokenizers_damaged_file_is_named(copy, name):
    (file := copy("single") / name).write_text('{"eos_token": ')
    with pytest.raises(ValueError, match=str(file)):
        load_tokenizer(str(file.parent))


def test_damaged_settings_of_a_quantiser_are_named(copy):
    folder = copy("single")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({"lm_head.weight_scale": torch.ones(1)}))
    (file := folder / "hf_quant_config.json").write_text('{"quantization": ')
    with pytest.raises(ValueError, match=str(file)):
        load(folder)


def test_the_wrapper_names_a_damaged_config(copy):
    (file := copy("single") / "config.json").write_text("[]")
    with pytest.raises(ValueError, match=str(file)):
        kt_kernel.KTMoEWrapper(0, 6, 2, 48, 20, weight_path=str(file.parent)).load_weights(torch.arange(6))


@pytest.mark.parametrize("how", ["written over", "replaced", "one shard", "with the old times"])
def test_experts_are_not_trained_from_files_that_have_changed(tmp_path, how):
    def write(place, seed):
        return write_tiny_checkpoint(place, seed=seed, max_shard_size="100KB")

    path, other = write(tmp_path / "model", 0), write(tmp_path / "other", 1)
    model = load(path, weights="int8")
    before = logits(model)
    if how == "one shard":
        index = json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]
        last = index["model.layers.1.mlp.experts.5.up_proj.weight"]
        (other / last).replace(path / last)
    elif how == "replaced":
        path.rename(tmp_path / "old")
        other.rename(path)
    elif how == "with the old times":
        for file in path.glob("*.safetensors"):
            old = file.stat()
            file.write_bytes((other / file.name).read_bytes())
            os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    else:
        write(path, 1)
    with pytest.raises(ValueError, match=f"{path}.* has changed since the model was loaded"):
        kt_kernel.train_experts(model)
    assert torch.equal(logits(model), before)


def test_a_gguf_file_that_is_replaced_while_it_is_read_is_refused(tmp_path):
    write_gguf(path := tmp_path / "tiny.gguf")
    tensor = GgufFile(path).tensor("blk.0.ffn_up_exps.weight")
    write_gguf(path)
    with pytest.raises(ValueError, match=f"{path} has changed"):
        tensor.row_bytes(range(1))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("adapter_config.json", {"r": rank}) for rank in (10**9, 0, "8", None)),
        *(("adapter_config.json", {"lora_alpha": alpha}) for alpha in (float("nan"), "16")),
        ("adapter_config.json", {"rank_pattern": {"q_proj": 10**9}}),
        ("adapter_config.json", {"target_modules": 1}),
        ("adapter_config.json", {"bias": "some"}),
        ("adapter_config.json", b"[]"),
        ("adapter_config.json", b'{"r": '),
        ("kt_moe.json", {"halves": 1}),
        ("kt_moe.json", {"lora_dropout": "much"}),
        ("kt_moe.json", b""),
    ],
    ids=str,
)
def test_an_adapters_damaged_config_is_named_and_the_model_stays_plain(copy, name, change):
    file, model = copy("adapter") / name, offloaded()
    file.write_bytes(change) if isinstance(change, bytes) else edit_json(file, **change)
    with pytest.raises(ValueError, match=str(file)):
        kt_kernel.load_adapter(model, file.parent)
    assert "lora" not in str(model)


def as_an_earlier_release_saved_it(folder):
    edit_tensors(folder / WEIGHTS, lambda tensors: None)
    extras = json.loads((folder / "kt_moe.json").read_text())
    extras.pop("weights_are_marked", None)
    extras["weights_xxh3_128"] = xxhash.xxh3_128_hexdigest((folder / WEIGHTS).read_bytes())
    (folder / "kt_moe.json").write_text(json.dumps(extras))
    (config := folder / "adapter_config.json").write_text(config.read_text() + "\n")


def zero(file, start, count):
    data = bytearray(file.read_bytes())
    assert any(data[start : start + count])
    data[start : start + count] = bytes(count)
    file.write_bytes(data)


@pytest.mark.parametrize("count", [4096, 2])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_damaged_adapter_is_refused_wherever_it_is_read(sound, copy, tmp_path, is_old, count):
    folder = copy("adapter")
    if is_old:
        as_an_earlier_release_saved_it(folder)
    assert kt_kernel.load_adapter(offloaded(), folder).peft_config["default"].lora_dropout == 0.25
    zero(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size // 2, count)
    for read in (
        lambda: kt_kernel.load_adapter(offloaded(), folder),
        lambda: peft.PeftModel.from_pretrained(offloaded(), folder),
        lambda: adapted().load_adapter(folder, "second"),
        lambda: offloaded().load_adapter(str(folder)),
        lambda: load(folder),
        lambda: kt_kernel.merge_checkpoint(folder, tmp_path / "out"),
        lambda: kt_kernel.export_adapter(folder, tmp_path / "out", "vllm"),
        lambda: kt_kernel.export_adapter(folder, tmp_path / "out", "gguf"),
    ):
        with pytest.raises(ValueError, match=f"{folder / WEIGHTS} is damaged"):
            read()
    assert not (tmp_path / "out").exists()


def test_a_damaged_adapter_in_pytorchs_format_is_refused(tmp_path):
    adapted().save_pretrained(tmp_path, safe_serialization=False)
    zero(file := tmp_path / "adapter_model.bin", file.stat().st_size // 2, 64)
    with pytest.raises(ValueError, match=f"{file} is damaged"):
        kt_kernel.load_adapter(offloaded(), tmp_path)


@pytest.mark.filterwarnings("error:.*kt_moe")
@pytest.mark.parametrize(
    ("is_old", "program"),
    [(False, "peft"), (False, "script"), (False, "careful"), (False, "bare"), (True, "peft"), (True, "bare")],
)
def test_an_adapter_that_another_program_has_saved_again_loads(tmp_path, is_old, program):
    stock = in_stock_peft(adapted(), folder := Path(tmp_path))
    if is_old:
        as_an_earlier_release_saved_it(folder)
    with torch.no_grad():
        for name, parameter in stock.named_parameters():
            parameter *= -1 if "lora_B" in name else 1
    if program == "peft":
        stock.save_pretrained(folder)
    else:
        tensors = {
            name: -each if "lora_B" in name else each.clone() for name, each in load_file(folder / WEIGHTS).items()
        }
        with safe_open(folder / WEIGHTS, "pt") as file:
            metadata = {"script": {"format": "pt"}, "careful": file.metadata(), "bare": None}[program]
        save_file(tensors, folder / WEIGHTS, metadata)
    assert_same_logits(logits(kt_kernel.load_adapter(offloaded(), folder)), logits(stock))
