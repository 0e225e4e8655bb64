"""A model whose tokenizer is a Python program of its own, as Kimi's is."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from cli_support import assert_same_adapter, assistant, user
from tiny_models import tiny_model, tiny_tokenizer
from transformers import AutoTokenizer

CODE = """
from pathlib import Path

from transformers import PreTrainedTokenizer

Path("the code ran").touch()


class LetterTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **options):
        self.letters = Path(vocab_file).read_text()
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self.letters)

    def get_vocab(self):
        return {letter: id for id, letter in enumerate(self.letters)} | self.added_tokens_encoder

    def _tokenize(self, text, **_):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.letters.index(token)

    def _convert_id_to_token(self, id):
        return self.letters[id]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)

    def save_vocabulary(self, folder, filename_prefix=None):
        (file := Path(folder, "tiktoken.model")).write_text(self.letters)
        return (str(file),)
"""
LETTERS = "\n" + "".join(map(chr, range(32, 127)))
SPECIAL = ["[EOS]", "[PAD]", "<|im_start|>", "<|im_end|>"]
CHATS = [[user("Who?"), assistant("Ada")], [user("Where?"), assistant("Oslo")]]
TRUST = "--trust-remote-code"


@pytest.fixture
def model(kt_moe, tmp_path, monkeypatch):
    """As Kimi's, its tokenizer's end token is not the one that ends a turn."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, size = tmp_path / "model", len(LETTERS) + len(SPECIAL)
    tiny_model("deepseek_v3", vocab_size=size, eos_token_id=size - 1).save_pretrained(folder)
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_letters.LetterTokenizer", None]},
        "tokenizer_class": "LetterTokenizer",
        "added_tokens_decoder": {id: {"content": one, "special": True} for id, one in enumerate(SPECIAL, len(LETTERS))},
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
        "chat_template": tiny_tokenizer().chat_template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_letters.py").write_text(CODE)
    (folder / "tiktoken.model").write_text(LETTERS)
    return folder


def test_the_code_is_not_run_without_the_option(kt_moe, model, write):
    for command in (("train", "--model", model, "--data", write(CHATS)), ("verify", model), ("chat", model)):
        assert f"a Python program of the model's own, which runs only with {TRUST}" in kt_moe(*command).cause
    assert not Path("the code ran").exists()


@pytest.mark.slow
def test_with_the_option_it_is_verified(kt_moe, model):
    outcome = kt_moe("verify", model, TRUST, "--prompt", "Who?", "--threads", 1)
    assert (outcome.status, outcome.line("prompt")) == (0, "'Who?' (4 tokens)")
    assert Path("the code ran").exists()


@pytest.mark.slow
def test_with_the_option_it_trains_and_resumes_and_the_printed_commands_work(kt_moe, model, write):
    options = "--steps 40 --save-steps 38 --learning-rate 0.02 --rank 4 --eval-fraction 0 --threads 1 --dtype float32"
    assert kt_moe("train", "--model", model, TRUST, "--data", write(CHATS), *options.split()).status == 0
    shutil.copytree("output/run-1", "resumed", ignore=shutil.ignore_patterns("adapter", "checkpoint-40"))
    outcome = kt_moe("train", "--resume", "resumed")
    assert outcome.line("resuming").startswith("after step 38")
    assert_same_adapter("resumed", "output/run-1")

    chat, export, merge = (shlex.split(outcome.line(label))[1:] for label in ("try it", "export it", "or merge it"))
    assert kt_moe(*chat, "--prompt", "Who?").out == "Ada\n"
    assert (kt_moe(*export).status, kt_moe(*merge).status) == (0, 0)
    assert kt_moe("chat", "resumed/adapter-merged", TRUST, "--prompt", "Where?").out == "Oslo\n"
    tokenizer = AutoTokenizer.from_pretrained("resumed/adapter-merged", trust_remote_code=True)
    assert tokenizer("A<|im_end|>").input_ids == [LETTERS.index("A"), len(LETTERS) + 3]
