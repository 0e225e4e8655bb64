"""How files on the Hub are named. This needs no client, which must not be imported before the command has set it up."""

import os
import re
from argparse import ArgumentTypeError

from kt_kernel.base import _arguments

MODEL_HELP = "a checkpoint folder, a GGUF file, or the name of either on the Hugging Face Hub"

_GGUF_BY_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)", re.IGNORECASE)
_IN_CACHE = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")


def gguf_by_name(name: str) -> tuple[str, str] | None:
    """The repository and the file in a name such as org/model-GGUF/model-Q4_K_M.gguf, unless it is a local path."""
    match = _GGUF_BY_NAME.fullmatch(name)
    return (match[1], match[2]) if match and not os.path.exists(match[1]) else None


def origin_in_cache(path: str | os.PathLike[str]) -> tuple[str, str, str] | None:
    """The repository, the commit and the file's name there, of a path in the Hub's cache."""
    match = _IN_CACHE.fullmatch(os.fspath(path))
    return (match[1].replace("--", "/"), match[2], match[3]) if match else None


def model_name(text: str) -> str:
    """A model as it is typed on a command line. A local one becomes an absolute path."""
    path = _arguments.path(text)
    if os.path.isfile(os.path.join(path, "config.json")) or os.path.isfile(path):
        return path
    if os.path.exists(path):
        files = sorted(name for name in os.listdir(path) if name.lower().endswith(".gguf"))
        advice = f"; name a GGUF file itself, such as {os.path.join(text, files[0])}" if files else ""
        raise ArgumentTypeError(f"{text} is not a checkpoint folder: it has no config.json{advice}")
    if gguf_by_name(text):
        return text
    if text.lower().endswith(".gguf"):
        raise ArgumentTypeError(f"there is no file {text}")
    if text.startswith(("/", ".", "~")) or text.count("/") > 1:
        raise ArgumentTypeError(f"there is no folder {text}")
    return text
