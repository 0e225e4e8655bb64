"""The files of a merged checkpoint other than its weights: the base's own, so that whatever read those reads these."""

import json
import os
import re
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import CONFIG_NAME

from kt_kernel.formats.gguf._file import is_gguf
from kt_kernel.hf.export._base import Base
from kt_kernel.hf.gguf._tokenizer import load_gguf_tokenizer

_WANTED = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")
_OF_OLD_WEIGHTS = re.compile(r".*\.index\.json|(hf_)?quant(ize|ization)?_config\.json|adapter_config\.json")
_OF_TOKENIZER = ("tokenizer*", "chat_template*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt")


def _copy(name: str, revision: str | None, patterns: tuple[str, ...], stage: Path) -> None:
    folder = name if os.path.isdir(name) else snapshot_download(name, revision=revision, allow_patterns=list(patterns))
    for file in (file for pattern in patterns for file in Path(folder).glob(pattern)):
        if file.is_file() and not _OF_OLD_WEIGHTS.fullmatch(file.name):
            shutil.copyfile(file, stage / file.name)


def write_side_files(stage: Path, base: Base, adapter: str, config_changes: dict[str, object]) -> None:
    """A tokenizer beside the adapter wins, since training may have given it a template or new tokens."""
    if is_gguf(base.name):
        base.config.save_pretrained(stage)
        load_gguf_tokenizer(base.name).save_pretrained(stage)
    else:
        _copy(base.name, base.revision, _WANTED, stage)
    _copy(adapter, None, _OF_TOKENIZER, stage)
    config = json.loads((stage / CONFIG_NAME).read_bytes())
    text = config.get("text_config") or config
    for part in (config, text):
        part.pop("quantization_config", None)
        part |= {key: value for key, value in config_changes.items() if part is text or key != "vocab_size"}
    (stage / CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n")
