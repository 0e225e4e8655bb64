"""How files on the Hub are named. This needs no client, which must not be imported before the command has set it up."""

import os
import re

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
