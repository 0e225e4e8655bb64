"""The files of a merged checkpoint other than its weights: the base's own, so that whatever read those reads these."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from kt_kernel.base._json import read_object, write_json
from kt_kernel.checkpoint._hub import fetch
from kt_kernel.export._base import Base
from kt_kernel.models._configs import read_generation_config
from kt_kernel.models._quiet import TerminalBar
from kt_kernel.models._stop_tokens import led_by, save_generation_config, token_ids
from kt_kernel.models.gguf._tokenizer import gguf_tokenizer

_WANTED = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")
_OF_OLD_WEIGHTS = re.compile(r".*\.index\.json|(hf_)?quant(ize|ization)?_config\.json|adapter_config\.json")
_TOKENIZER_CONFIG, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_OF_TOKENIZER = ("tokenizer*", "chat_template*", _SPECIAL_TOKENS, "added_tokens.json", "vocab*", "merges.txt")
_MOST_NEEDED = (GENERATION_CONFIG_NAME, _TOKENIZER_CONFIG, "tokenizer.json", "tokenizer.model", "chat_template.jinja")
_EOS = "eos_token_id"
_IDS = ("bos_token_id", _EOS, "pad_token_id")


def _folder(name: str, revision: str | None, patterns: tuple[str, ...], config: str) -> Path:
    """Without the Hub, the cached copy of a repository stands for all of it. `config` is a file that it must have."""
    if os.path.isdir(name):
        return Path(name)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=TerminalBar))
    except LocalEntryNotFoundError:
        # `fetch` passes over a file that is out of reach, and raises an error for a download that has failed.
        found, *_ = [fetch(name, file, {"revision": revision}) for file in (config, *_MOST_NEEDED)]
        if found is None:
            raise
        return found.parent


def _copy(folder: Path, patterns: tuple[str, ...], stage: Path) -> None:
    for file in (file for pattern in patterns for file in folder.glob(pattern)):
        if file.is_file() and not _OF_OLD_WEIGHTS.fullmatch(file.name):
            shutil.copyfile(file, stage / file.name)


def _read(file: Path) -> dict[str, Any]:
    return read_object(file) if file.is_file() else {}


def _keep_end_token(stage: Path, adapter: Path) -> None:
    """The base's older file of special tokens would overrule the adapter's tokenizer."""
    end, older = _read(adapter / _TOKENIZER_CONFIG).get("eos_token"), _read(stage / _SPECIAL_TOKENS)
    before = older.get("eos_token", end)
    if isinstance(end, str) and end != (before.get("content") if isinstance(before, dict) else before):
        write_json(stage / _SPECIAL_TOKENS, older | {"eos_token": end})


def _keep_stop_tokens(stage: Path, adapter: Path, text_config: dict[str, Any], config: dict[str, Any]) -> None:
    """Those that training taught are added to the base's, whose other settings stay."""
    from_config = {key: value for key, value in (config | text_config).items() if key in _IDS and value is not None}
    generation = _read(stage / GENERATION_CONFIG_NAME) or from_config
    own, taught = (token_ids(one.get(_EOS)) for one in (generation, _read(adapter / GENERATION_CONFIG_NAME)))
    if set(taught) <= set(own):
        return
    write_json(stage / GENERATION_CONFIG_NAME, generation | {_EOS: token_ids(taught, own)})
    if taught[0] not in own:
        for part in (config, text_config):
            if part is text_config or part.get(_EOS) is not None:
                part[_EOS] = led_by(taught[0], part.get(_EOS))


def write_side_files(stage: Path, base: Base, adapter: str, config_changes: dict[str, object]) -> None:
    """A tokenizer beside the adapter wins, since training may have given it a template or new tokens."""
    if base.checkpoint.gguf:
        base.config.save_pretrained(stage)
        gguf_tokenizer(base.checkpoint.gguf).save_pretrained(stage)
        save_generation_config(read_generation_config(base.checkpoint), stage)
    else:
        _copy(_folder(base.name, base.revision, _WANTED, CONFIG_NAME), _WANTED, stage)
    tuned = _folder(adapter, None, (*_OF_TOKENIZER, GENERATION_CONFIG_NAME), "adapter_config.json")
    _copy(tuned, _OF_TOKENIZER, stage)
    _keep_end_token(stage, tuned)
    config = _read(stage / CONFIG_NAME)
    text = config.get("text_config") or config
    for part in (config, text):
        part.pop("quantization_config", None)
        part |= {key: value for key, value in config_changes.items() if part is text or key != "vocab_size"}
    _keep_stop_tokens(stage, tuned, text, config)
    write_json(stage / CONFIG_NAME, config)
