"""A file's text, a chunk at a time."""

import codecs
import gzip
import json
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from io import BufferedReader
from itertools import chain
from pathlib import Path

from kt_kernel.data._limits import LONGEST, TOO_LONG, DataError, Place

_CHUNK = 2**20
# Text packs 3 to 10 times, and records that share a long system prompt 50 times.
_MOST_PACKED, _STRETCH = 250, 32 * _CHUNK


def _unpacked(path: Path, file: BufferedReader) -> Iterator[bytes]:
    line, unpacked, packed_before = 1, 0, 0
    try:
        with gzip.open(file) as stream:
            while data := stream.read(_CHUNK):
                yield data
                line, unpacked = line + data.count(b"\n"), unpacked + len(data)
                if unpacked % _STRETCH == 0 and file.seekable():
                    if (file.tell() - packed_before) * _MOST_PACKED < _STRETCH:
                        cause = f"it unpacks to more than the limit of {_MOST_PACKED} times its size"
                        raise DataError(Place(str(path), line), f"{cause}; if that is intended, unpack it first")
                    packed_before = file.tell()
    except (EOFError, OSError, zlib.error) as error:
        raise DataError(Place(str(path), line), f"damaged gzip file: {error}") from error


def _bytes(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield from iter(lambda: file.read(_CHUNK), b"")
            return
        if file.seekable():  # Unpacking is far quicker than parsing, so a bad file is refused at once.
            deque(_unpacked(path, file), maxlen=0)
            file.seek(0)
        yield from _unpacked(path, file)


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n?", lambda ends: "\n" * (1 if "\n" in ends[0] else len(ends[0])), text)


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Decompressed and decoded, with Unix line ends. Unicode encodings are recognised; others must be named."""
    chunks = _bytes(path)
    first = next(chunks, b"")
    encoding = encoding or json.detect_encoding(first)
    decoder, line, held = codecs.getincrementaldecoder(encoding)(), 1, ""
    for data in chain([first], chunks, [b""]):
        try:
            text = held + decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += _unix_lines(held + error.object[: error.start].decode(encoding, "replace")).count("\n")
            cause = f"byte {error.object[error.start]:#04x} is not {encoding}"
            raise DataError(Place(str(path), line), f"{cause}; name the encoding, as in --encoding cp1252") from error
        # What these mean depends on what follows: half of a line end, or DOS's end of file.
        held = text[len(text.rstrip("\r\x1a")) :][-_CHUNK:] if data else ""
        text = _unix_lines(text.removesuffix(held) if data else text.rstrip("\x1a"))
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise DataError(Place(str(path), line), "a NUL byte: this is not a text file")
        yield text.lstrip("\ufeff") if data is first else text
        line += text.count("\n")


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
