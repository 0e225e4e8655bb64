"""A model's small files, with errors that name the model."""

from typing import Any

from transformers import AutoConfig, AutoTokenizer

from kt_kernel.formats.gguf._file import is_gguf
from kt_kernel.hf._configs import read_config
from kt_kernel.hf.gguf._tokenizer import load_gguf_tokenizer


def load_config(name: str, revision: str | None = None) -> Any:
    """Model code that comes with a checkpoint is never run."""
    try:
        return read_config(AutoConfig, name, {"revision": revision, "trust_remote_code": False}, {})[0]
    except Exception as error:  # Configs check themselves, with exceptions of many kinds.
        if is_gguf(name):  # Its errors name the file.
            raise
        raise ValueError(f"cannot read the config of {name}: {error}") from error


def load_tokenizer(name: str, revision: str | None = None, adapter: str | None = None, trust: bool = False) -> Any:
    """The model's, or the one that was saved with `adapter`. Only with `trust` is code of its own run."""
    if is_gguf(name) and not adapter:
        return load_gguf_tokenizer(name)
    config = load_config(name, revision)
    name, revision = (adapter, None) if adapter else (name, revision)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, revision=revision, trust_remote_code=trust)
    except Exception as error:
        raise ValueError(f"cannot read the tokenizer of {name}: {error}") from error
    # Without its files, transformers returns a tokenizer that knows only special tokens.
    if not set(tokenizer("a b", add_special_tokens=False)["input_ids"]) - set(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer files")
    return tokenizer
