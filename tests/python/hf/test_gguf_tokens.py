"""A GGUF file's tokens and sampling settings, where llama.cpp's differ from what transformers would make of them."""

import json
import pickle

import huggingface_hub.constants
import llama_cpp_tools
import numpy
import pytest
from tiny_gguf import tokenizer_settings, write_file
from transformers import AutoTokenizer, GenerationConfig

import kt_kernel
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.models._configs import read_generation_config
from kt_kernel.models.gguf._tokenizer import gguf_tokenizer

BOS, NORMAL, CONTROL = 1, 1, 3
TURNS = "{% for turn in messages %}{{ turn.content }}\n{% endfor %}"
# Each of these prints a line for each turn.
TEMPLATES = [
    TURNS,
    f"  {{# indented #}}\n{TURNS}\n",
    "{{ bos_token }}" + TURNS,
    "<|im_start|>" + TURNS,
    "{% if messages[0].role == 'system' %}{{ bos_token }}{% endif %}" + TURNS + "\n",
]
CHATS = [[{"role": "user", "content": "it"}], [{"role": "system", "content": "is"}, {"role": "user", "content": "it"}]]


def write(path, tokens=(), **changes):
    """The tiny tokenizer with more `tokens`, all typed as normal ones, and embeddings for them."""
    settings = tokenizer_settings() | {"general.architecture": "qwen3moe", "tokenizer.ggml.bos_token_id": BOS}
    settings["tokenizer.ggml.tokens"] += tokens
    settings["tokenizer.ggml.token_type"] += len(tokens) * [NORMAL]
    embeddings = numpy.zeros((len(settings["tokenizer.ggml.tokens"]), 4), numpy.uint8), "F32"
    return write_file(path / "tiny.gguf", settings | changes, {"token_embd.weight": embeddings})


def test_a_large_vocabulary_loads_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    tokenizer = kt_kernel.load_gguf_tokenizer(path := write(tmp_path, [f"word{n}" for n in range(100_000)]))
    assert (tokenizer("itis").input_ids, tokenizer.name_or_path) == ([259, 260], str(path))


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_begins_with_one_bos_if_the_file_adds_it_and_also_after_a_save(tmp_path, template):
    named = {"tokenizer.chat_templates": ["other"], "tokenizer.chat_template.other": template}
    path = write(tmp_path, **{"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": True} | named)
    first = kt_kernel.load_gguf_tokenizer(path)
    first.save_pretrained(tmp_path / "saved")
    for tokenizer in (first, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        for chat in CHATS:
            wanted = tokenizer("".join(turn["content"] + "\n" for turn in chat), add_special_tokens=False).input_ids
            for name in (None, "other"):
                assert tokenizer.apply_chat_template(chat, chat_template=name).input_ids == [BOS, *wanted]


def test_bos_leaves_the_assistants_mask_in_place_and_comes_only_if_the_file_adds_it(tmp_path):
    template = "is{% generation %}{{ messages[0].content }}{% endgeneration %}"
    for adds in (False, True):
        path = write(tmp_path, **{"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds})
        chat = kt_kernel.load_gguf_tokenizer(path).apply_chat_template(CHATS[0], return_assistant_tokens_mask=True)
        assert (chat.input_ids, chat["assistant_masks"]) == (adds * [BOS] + [260, 259], adds * [0] + [0, 1])


@pytest.mark.parametrize(
    "token", ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "</s>", "<|fim_prefix|>", "<|channel|>"]
)
def test_a_control_token_that_is_typed_as_a_normal_one_stays_whole(tmp_path, token):
    tokens = ["<a>", "<b>", "<c>", *tokenizer_settings()["tokenizer.ggml.tokens"][3:-2], token, "<|other|>"]
    types = 3 * [CONTROL] + (len(tokens) - 3) * [NORMAL]
    path = write(tmp_path, **{"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types})
    tokenizer = kt_kernel.load_gguf_tokenizer(path)
    assert tokenizer(f"it{token}is").input_ids == [259, len(tokens) - 2, 260]
    assert len(tokenizer("<|other|>").input_ids) == len("<|other|>")


def test_a_run_of_earlier_rules_keeps_the_tokens_that_it_began_with(tmp_path):
    settings = {"tokenizer.chat_template": "{{ messages[0].content }}</s>", "tokenizer.ggml.add_bos_token": True}
    path = str(write(tmp_path, ["</s>"], **settings))
    assert gguf_tokenizer(GgufFile(path)).apply_chat_template(CHATS[0]).input_ids == [BOS, 259, 272]
    earlier = gguf_tokenizer(GgufFile(path), rules=2)
    assert earlier.convert_ids_to_tokens(earlier.apply_chat_template(CHATS[0]).input_ids) == ["it", *"</s>"]


def generation_config(path):
    read_generation_config(open_checkpoint(path)).save_pretrained(path.parent)  # which refuses settings that contradict
    return GenerationConfig.from_pretrained(path.parent)


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "do_sample": True},
        ),
        ({"top_k": -1, "min_p": 0.05, "mirostat": 2}, {"top_k": 0, "min_p": 0.05, "mirostat": 2, "do_sample": True}),
        ({"temp": 0.0, "top_k": 20, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1, "do_sample": False}),
        ({}, {}),
    ],
)
def test_sampling_settings_are_kept(tmp_path, sampling, wanted):
    config = generation_config(write(tmp_path, **{f"general.sampling.{key}": sampling[key] for key in sampling}))
    found = {key: value for key, value in config.to_diff_dict().items() if not key.endswith(("_id", "_version"))}
    assert found == wanted


def test_generation_stops_at_every_token_at_which_llama_cpp_does(tmp_path):
    tokens = ["<|user|>", "<|observation|>", "<|listed|>", "<|end|>", "<|file_sep|>"]
    named = {"eot_token_id": 272, "eom_token_id": 273, "eos_token_ids": [2, 274]}
    settings = {f"tokenizer.ggml.{key}": value for key, value in named.items()}
    assert generation_config(write(tmp_path, tokens, **settings)).eos_token_id == [2, 272, 273, 274, 0, 275, 276]
    assert generation_config(write(tmp_path, ["<|end|>", "<|return|>", "<|call|>"])).eos_token_id == [2, 0, 273, 274]


def test_a_sentencepiece_vocabulary_is_saved_with_its_scores_and_loads_in_stock_transformers(tmp_path):
    pieces = {"<unk>": 0, "<s>": 0, "</s>": 0, "\u2581": -1, "a": -2, "b": -3, "ab": -5, "ba": -4.5}
    own = {"model": "llama", "tokens": [*pieces], "scores": [*map(float, pieces.values())]}
    own |= {"token_type": [2, CONTROL, CONTROL, *5 * [NORMAL]]}
    first = kt_kernel.load_gguf_tokenizer(write(tmp_path, **{f"tokenizer.ggml.{key}": own[key] for key in own}))
    pickle.loads(pickle.dumps(first)).save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")("aba").input_ids == [BOS, 3, 4, 7]
    # The last piece is its text, its score and its type.
    assert b"\x0a\x02ba\x15\x00\x00\x90\xc0\x18\x01" in (tmp_path / "saved/tokenizer.model").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "llama-spm", "refact"])
def test_llama_cpp_gives_a_chat_the_same_tokens_when_all_types_are_normal(tmp_path, name):
    settings = GgufFile(llama_cpp_tools.home() / f"source/models/ggml-vocab-{name}.gguf").metadata
    types, tokens = settings["tokenizer.ggml.token_type"], settings["tokenizer.ggml.tokens"]
    named = {settings.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "unknown", "padding")}
    marks = [number for number, kind in enumerate(types) if kind == CONTROL and number not in named][:20]
    for number in marks:
        types[number] = NORMAL
    settings |= {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "{{ messages[0].content }}"}
    path = write_file(tmp_path / "vocabulary.gguf", settings, {})
    (tmp_path / "text").write_text(text := " and ".join(["Hello", *(tokens[number] for number in marks), "</s>"]))
    ids = llama_cpp_tools.run("llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape")
    chat = kt_kernel.load_gguf_tokenizer(path).apply_chat_template([{"role": "user", "content": text}])
    assert chat.input_ids == json.loads(ids)
