"""A model's small files, with errors that name the model."""

import copy
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from kt_kernel.base._json import read_object
from kt_kernel.checkpoint._hub import fetch, gguf_advice
from kt_kernel.checkpoint.gguf._file import is_gguf
from kt_kernel.models._configs import blaming_config, read_config
from kt_kernel.models._quiet import errors_only
from kt_kernel.models._survey import meta_model
from kt_kernel.models.gguf._tokenizer import load_gguf_tokenizer


def load_config(name: str, revision: str | None = None) -> Any:
    """Model code that comes with a checkpoint is never run."""
    hub = {"revision": revision, "trust_remote_code": False}
    with errors_only():
        config = read_config(AutoConfig, name, hub, {})[0]
        with blaming_config(name):  # Some settings are found wrong only as the model is built.
            plain = copy.deepcopy(config)
            for part in (plain, plain.get_text_config(decoder=True)):
                vars(part).pop("quantization_config", None)
            meta_model(plain, trust_remote_code=False)
    return config


def _has_own_code(name: str, revision: str | None) -> bool:
    """transformers might put the tokenizer of the model's family in its place, without the files for it."""
    file = fetch(name, "tokenizer_config.json", hub := {"revision": revision})
    settings = read_object(file) if file else {}
    return bool(settings.get("auto_map")) and not fetch(name, "tokenizer.json", hub)


def _require_readable(name: str, revision: str | None) -> None:
    """transformers does not say which of a tokenizer's files is damaged."""
    for stem in ("tokenizer_config", "tokenizer", "special_tokens_map", "added_tokens", "vocab"):
        if file := fetch(name, f"{stem}.json", {"revision": revision}):
            read_object(file)


def load_tokenizer(name: str, revision: str | None = None, adapter: str | None = None, trust: bool = False) -> Any:
    """The model's, or the one that was saved with `adapter`. Only with `trust` is code of its own run."""
    if is_gguf(name) and not adapter:
        return load_gguf_tokenizer(name)
    config = load_config(name, revision)
    name, revision = (adapter, None) if adapter else (name, revision)
    try:
        if not trust and _has_own_code(name, revision):
            raise ValueError("it is a Python program of the model's own, which runs only with --trust-remote-code")
        with errors_only():
            tokenizer = AutoTokenizer.from_pretrained(name, config=config, revision=revision, trust_remote_code=trust)
    except Exception as error:
        _require_readable(name, revision)
        raise ValueError(f"cannot read the tokenizer of {name}: {error}") from error
    # Without its files, transformers returns a tokenizer that knows only special tokens.
    if not set(tokenizer("a b", add_special_tokens=False)["input_ids"]) - set(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer files{gguf_advice(name, {'revision': revision})}")
    return tokenizer
