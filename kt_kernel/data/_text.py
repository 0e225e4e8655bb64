"""A file's text, a chunk at a time."""

import io
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

from xopen import xopen

from kt_kernel.data._limits import LONGEST, TOO_LONG, DataError, Place

_CHUNK = 2**20
# Text packs 3 to 10 times, and records that share a long system prompt 50 times. A small file may pack any amount.
_MOST_PACKED, _SMALL = 250, 2**25
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # "surrogateescape" gives these for the bytes that it cannot decode.
_CURE = "save the file as UTF-8, or name its encoding, as in --encoding cp1252"


def _decoded(path: Path, encoding: str | None) -> Iterator[str]:
    line, length = 1, 0
    with path.open("rb") as file:
        try:
            data = io.BufferedReader(xopen(file, "rb", threads=0))  # type: ignore[type-var]
            stream = io.TextIOWrapper(data, encoding or json.detect_encoding(data.peek(4)), "surrogateescape")
            while text := stream.read(_CHUNK):
                if bad := _NOT_TEXT.search(text):
                    line += text.count("\n", 0, bad.start())
                    byte = f"byte {ord(bad[0]) & 0xFF:#04x} is not {stream.encoding}"
                    raise UnicodeError("a NUL byte is not text" if bad[0] == "\0" else byte)
                line, length = line + text.count("\n"), length + len(text)
                if file.seekable() and length > _SMALL + _MOST_PACKED * file.tell():
                    raise OSError(f"it expands to more than the limit of {_MOST_PACKED} times its size")
                yield text
        except UnicodeError as error:
            raise DataError(Place(str(path), line), f"{error}; {_CURE}") from error
        except Exception as error:  # Each decompressor has errors of its own.
            cause = f"the file cannot be read: {error}; if it is compressed and not damaged, unpack it first"
            raise DataError(Place(str(path), line), cause) from error


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Unpacked and decoded, with Unix line ends, and without a byte-order mark or DOS's end of file."""
    if path.suffix.lower() == ".gz" and path.is_file():
        deque(_decoded(path, encoding), maxlen=0)  # This is far quicker than parsing, so a bad file is refused at once.
    for number, (text, following) in enumerate(pairwise(chain(_decoded(path, encoding), [""]))):
        text = text if number else text.lstrip("\ufeff")
        yield text if following else text.rstrip("\x1a")


def trimmed(chunks: Iterable[str], place: Place) -> Iterator[str]:
    """Without the text's first empty lines and its last white space."""
    held, begun = "", False
    for chunk in chunks:
        text = held + chunk if begun else (held + chunk).lstrip("\n")
        if body := text.rstrip():
            begun = True
            yield body
        if len(held := text[len(body) :]) > LONGEST:
            raise DataError(place, TOO_LONG)
