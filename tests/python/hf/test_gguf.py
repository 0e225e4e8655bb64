"""Loading GGUF files that the `gguf` package wrote, whole and damaged."""

import struct
import subprocess
import sys

import gguf
import numpy
import pytest
import torch
from gguf_blocks import decoded_types
from hf_support import assert_same_logits, logits
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from safetensors.torch import load_file
from tiny_gguf import EXPERTS, write_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

import kt_kernel
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.models._experts import offloaded_modules

UP = "blk.1.ffn_up_exps.weight"


def load(*name, **options):
    return kt_kernel.from_pretrained(*name, **{"threads": 1, "dtype": torch.float32} | options)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    return path, write_gguf(path)


def assert_same_weights(model, stock):
    ours = model.state_dict()
    assert all(torch.equal(ours[name], weight) for name, weight in stock.state_dict().items())


def test_a_model_has_the_values_of_its_file_and_its_experts_stay_quantised(written):
    path, stock = written
    model = load(path)
    assert_same_weights(model, stock)
    assert_same_logits(logits(model), logits(stock))
    formats = [experts.packed.weight_format.name for experts in offloaded_modules(model).values()]
    assert formats == ["int4 and int5 and int6", "bf16 and iq4"]
    assert (model.name_or_path, model.generation_config.eos_token_id) == (str(path), [2, 0])
    assert kt_kernel.from_pretrained(path, threads=1).lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", decoded_types())
def test_every_type_that_the_gguf_package_decodes_loads_with_its_values_in_little_more_memory(tmp_path, kind):
    dense = dict.fromkeys(("token_embd", "output", "attn_q"), kind)
    stock = write_gguf(tmp_path / "tiny.gguf", 2 * [3 * [kind]], dense=dense)
    model = load(tmp_path / "tiny.gguf")
    assert_same_weights(model, stock)
    stacks = [tensor for tensor in gguf.GGUFReader(tmp_path / "tiny.gguf").tensors if "_exps" in tensor.name]
    in_memory = sum(experts.packed.nbytes for experts in offloaded_modules(model).values())
    assert in_memory <= 1.7 * sum(tensor.n_bytes for tensor in stacks)


def test_nvfp4_weights_are_multiplied_by_their_second_scales(tmp_path):
    factors = {"blk.1.ffn_down_exps": [0.75, -3, 0.3125], "blk.0.attn_q": [0.625]}

    def edit(tensors):
        for stem, values in factors.items():
            tensors[f"{stem}.scale"] = numpy.float32(values).view(numpy.uint8), "F32"
            tensors[f"{stem}.input_scale"] = numpy.float32(len(values) * [7]).view(numpy.uint8), "F32"

    arguments = tmp_path / "tiny.gguf", 2 * [("Q4_K", "Q4_K", "NVFP4")], None, edit, "qwen3moe", {"attn_q": "NVFP4"}
    stock = write_gguf(*arguments)
    stack = stock.model.layers[1].mlp.experts.down_proj.data
    stack.copy_((stack * torch.tensor(factors["blk.1.ffn_down_exps"]).view(EXPERTS, 1, 1)).bfloat16())
    stock.model.layers[0].self_attn.q_proj.weight.data *= 0.625
    for weights in ("auto", "bf16"):
        assert_same_weights(load(tmp_path / "tiny.gguf", weights=weights), stock)
    factors["blk.1.ffn_down_exps"].pop()
    write_gguf(*arguments)
    with pytest.raises(ValueError, match=r"ffn_down_exps\.scale in .* has the shape \[2\]"):
        load(tmp_path / "tiny.gguf")


def test_a_file_is_found_by_gguf_file_by_any_of_its_parts_and_without_a_suffix(written, tmp_path, monkeypatch):
    stock = write_gguf(tmp_path / "split.gguf", split_max_tensors=10, small_first_shard=True)
    (tmp_path / "sha256-0123").symlink_to(written[0])
    monkeypatch.chdir(tmp_path)
    assert_same_weights(load(tmp_path, gguf_file="split-00001-of-00004.gguf"), stock)
    assert_same_weights(load("split-00003-of-00004.gguf"), stock)
    assert_same_weights(load("sha256-0123", pools=2), stock)
    (tmp_path / "split-00001-of-00004.gguf").rename("first.gguf")
    with pytest.raises(FileNotFoundError, match=r"split-00001-of-00004\.gguf is missing"):
        load("split-00002-of-00004.gguf")
    with pytest.raises(ValueError, match=r"first\.gguf has split\.no 0 and split\.count 4"):
        load("first.gguf")
    with pytest.raises(FileNotFoundError, match=r"has no other\.gguf"):
        load(tmp_path, gguf_file="other.gguf")


def test_weights_decodes_or_requantises_the_experts(written):
    path, stock = written
    model = load(path, weights="bf16")
    assert_same_weights(model, stock)
    assert not any(experts.packed.weight_format.quantised for experts in offloaded_modules(model).values())
    with pytest.warns(UserWarning, match="requantising"):
        model = load(path, weights="int8")
    assert {experts.packed.weight_format.name for experts in offloaded_modules(model).values()} == {"int8"}


def test_the_packed_cache_follows_the_file(tmp_path):
    for kinds in ("Q4_0", "IQ4_NL"):  # of the same size
        stock = write_gguf(tmp_path / "tiny.gguf", 2 * [(kinds, kinds, "Q8_0")])
        for _ in range(2):
            assert_same_weights(load(tmp_path / "tiny.gguf", packed_cache=tmp_path / "cache"), stock)


def test_saving_gives_a_checkpoint_that_stock_transformers_loads(written, tmp_path):
    model = load(written[0])
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), written[1])


@pytest.mark.filterwarnings("error:Could not find a config file")
@pytest.mark.parametrize("new_tokens", [0, 3])
def test_an_adapter_takes_the_embeddings_along_if_the_files_vocabulary_has_grown(written, tmp_path, new_tokens):
    model = load(written[0])
    model.resize_token_embeddings(model.config.vocab_size + new_tokens, mean_resizing=False)
    kt_kernel.get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert any("embed_tokens" in name for name in saved) == bool(new_tokens)


@pytest.mark.slow
def test_after_enable_transformers_own_gguf_file_keeps_the_codes(written):
    program = (
        "import sys, kt_kernel, transformers; kt_kernel.enable();"
        "load = transformers.AutoModelForCausalLM.from_pretrained;"
        "model = load(sys.argv[1], gguf_file='tiny.gguf', use_cache=False);"
        "print(model.model.layers[0].mlp.experts.packed.weight_format.name, model.config.norm_topk_prob,"
        "model.config.use_cache)"
    )
    done = subprocess.run([sys.executable, "-c", program, written[0].parent], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["int4 and int5 and int6 True False"], done.stderr


@pytest.mark.parametrize("adds_ends", [False, True])
def test_the_tokenizer_and_its_template_come_from_the_file_and_survive_a_save(tmp_path, adds_ends):
    ends = {"tokenizer.ggml.bos_token_id": 1} | {f"tokenizer.ggml.add_{end}_token": adds_ends for end in ("bos", "eos")}
    write_gguf(tmp_path / "tiny.gguf", settings=ends)
    first = kt_kernel.load_gguf_tokenizer(tmp_path, gguf_file="tiny.gguf")
    first.save_pretrained(tmp_path / "saved")
    for tokenizer in (first, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert tokenizer("it<|endoftext|>is").input_ids == adds_ends * [1] + [259, 0, 260] + adds_ends * [2]
        assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (2, 0)
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "é , 中"}], return_dict=False)
        assert tokenizer.decode(chat) == "<|im_start|>user\né , 中<|im_end|>\n"


def infinite_scale(name):
    def edit(tensors):
        tensors[name][0].reshape(-1)[:2] = 0, 0x7C

    return edit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "jamba"}, "the architecture 'jamba'"),
        ({"settings": {"general.type": "adapter"}}, "is not a model"),
        (
            {"edit": lambda tensors: tensors.update({UP: (numpy.zeros((3, 512, 256), numpy.uint8), "I8")})},
            f"{UP} in .* has the type I8",
        ),
        ({"edit": lambda tensors: tensors.pop(UP)}, f"lacks the tensor {UP}"),
        ({"edit": lambda tensors: tensors.pop("blk.0.attn_k.weight")}, r"lacks the tensor blk\.0\.attn_k\.weight"),
        ({"edit": lambda tensors: tensors.update({UP: (tensors[UP][0][:2], "IQ4_XS")})}, f"{UP} in .* has the shape"),
        (
            {"edit": lambda tensors: tensors.update({"blk.0.attn_q.scale": (numpy.zeros(4, numpy.uint8), "F32")})},
            r"blk\.0\.attn_q\.scale in .* has no place",
        ),
        ({"edit": infinite_scale(UP)}, f"{UP} in .* not finite"),
        ({"edit": infinite_scale("output.weight")}, r"output\.weight in .* not finite"),
        ({"settings": {"qwen3moe.block_count": 10**6}}, r"lacks the tensor blk\.2\."),
        ({"settings": {"qwen3moe.block_count": 1}}, r"blk\.1\..* in .* has no place"),
        ({"settings": {"qwen3moe.expert_count": 4000}}, r"_exps\.weight in .* call for \[4000,"),
        ({"settings": {"qwen3moe.expert_used_count": 4}}, r"expert_used_count in .* is 4, not from 1 to 3"),
        ({"settings": {"qwen3moe.embedding_length": 2**20}}, r"_exps\.weight in .* has the shape"),
        ({"settings": {"qwen3moe.attention.head_count": 2**20}}, r"blk\.0\.attn_.* 8,?388,?608"),
        ({"settings": {"qwen3moe.attention.head_count": 0}}, "head_count in .* is 0"),
        ({"settings": {"qwen3moe.context_length": "long"}}, "context_length in .* not of the type int"),
        ({"settings": {"qwen3moe.embedding_length": None}}, r"lacks the setting qwen3moe\.embedding_length"),
        ({"settings": {"qwen3moe.rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"settings": {"prism.hadamard.version": 1}}, r"has the setting prism\.hadamard\.version"),
    ],
)
def test_an_inconsistent_file_is_an_error_that_names_it_and_the_cause(tmp_path, options, message):
    write_gguf(tmp_path / "bad.gguf", **options)
    with pytest.raises(ValueError, match=message) as raised:
        load(tmp_path / "bad.gguf")
    assert "bad.gguf" in str(raised.value)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "viking", "pre-tokenizer 'viking'"),
        ("model", "t5", "kind 't5'"),
        ("merges", ["x yz"], "merges 'x' and 'yz'"),
        ("token_type", [1], "1 entries"),
        ("eos_token_id", 999, "eos_token_id is 999"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(tmp_path, key, value, message):
    write_gguf(tmp_path / "bad.gguf", settings={f"tokenizer.ggml.{key}": value})
    with pytest.raises(ValueError, match=rf"bad\.gguf .*{message}"):
        kt_kernel.load_gguf_tokenizer(tmp_path / "bad.gguf")


def test_a_truncated_file_names_the_tensor_that_it_ends_in(written, tmp_path):
    data = written[0].read_bytes()
    for tensor in GgufFile(written[0]).tensors.values():
        (tmp_path / "cut.gguf").write_bytes(data[: tensor.offset + tensor.nbytes - 1])
        with pytest.raises(ValueError, match=rf"cut\.gguf is truncated.* '{tensor.name}'"):
            load(tmp_path / "cut.gguf")
    for size in (0, 3, 4, 20, 100, 3000):
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"cut\.gguf is (truncated|not a GGUF)"):
            load(tmp_path / "cut.gguf")


@pytest.mark.parametrize("claim", [2**21, 2**40, 2**64 - 1])
def test_no_size_in_a_header_is_believed(written, tmp_path, claim):
    data = written[0].read_bytes()

    def after(name, skipped):
        return data.index(name.encode()) + len(name) + skipped, name

    # The two counts, a name's length, two arrays' lengths, and a tensor's dimensions and offset.
    places = [(8, ""), (16, ""), (24, ""), after("tokenizer.ggml.tokens", 8), after("tokenizer.ggml.token_type", 8)]
    for at, name in [*places, after(UP, 4), after(UP, 20), after(UP, 32)]:
        (tmp_path / "bad.gguf").write_bytes(data[:at] + struct.pack("<Q", claim) + data[at + 8 :])
        with pytest.raises(ValueError, match=rf"bad\.gguf is truncated or damaged.*{name}"):
            load(tmp_path / "bad.gguf")


@settings(max_examples=100)
@given(st.data())
def test_a_damaged_header_reads_or_is_an_error_that_names_the_file(written, data):
    content, path = bytearray(written[0].read_bytes()), written[0].with_name("damaged.gguf")
    header = min(tensor.offset for tensor in GgufFile(written[0]).tensors.values())
    content[data.draw(st.integers(0, header - 1))] = data.draw(st.sampled_from([0, 1, 9, 127, 255]))
    path.write_bytes(content)
    try:
        tensors = GgufFile(path).tensors.values()
    except ValueError as error:
        assert "damaged.gguf" in str(error)
    else:
        assert all(tensor.offset + tensor.nbytes <= len(content) for tensor in tensors)
