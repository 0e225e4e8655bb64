"""Published chat templates on a tiny tokenizer, and the examples that they give."""

import re
from datetime import date

import pytest
from cli_support import TEMPLATES
from tiny_models import tiny_tokenizer

from kt_kernel.data._examples import ExampleMaker
from kt_kernel.data._sources import read_records
from kt_kernel.train._settings import Settings

# Those of TRL's templates that take text, as their models have them.
PUBLISHED = [
    path.stem
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if not path.stem.endswith("_training") and not path.stem.startswith(("idefics", "llava", "smolvlm"))
]
OFTEN_USED = ["deepseekv3", "gemma4", "glm4moe", "gptoss", "llama3_2", "mistral", "qwen2_5", "qwen3", "qwen3_coder"]
every_template = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in OFTEN_USED else pytest.mark.slow) for name in PUBLISHED]
)


def examples_of(path, tokenizer, **options):
    options = Settings(**options)
    maker = ExampleMaker(tokenizer, options, date(2020, 1, 2))
    examples = list(maker.examples(read_records(path, options)))
    maker.tally.print()
    return examples


def tokenizer_for(name, folder=TEMPLATES):
    """Whatever looks like a special token is one."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = (folder / f"{name}.jinja").read_text(encoding="utf-8"), "<s>"
    marks = re.findall(r"<[|\uff5c/]?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]+\]", tokenizer.chat_template)
    tokenizer.add_tokens(sorted({*marks, "<|user|>"}))
    return tokenizer


def decoded(path, tokenizer, **options):
    """Each example's text, and the part of it that the loss covers."""
    return [
        (tokenizer.decode(example["input_ids"]), tokenizer.decode([t for t in example["labels"] if t >= 0]))
        for example in examples_of(path, tokenizer, **options)
    ]
