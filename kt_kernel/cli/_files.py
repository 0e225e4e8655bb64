"""Text and JSON files as people save them. Every value keeps its line, for error messages."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".jsonc"}
_OTHER_SUFFIXES = {".csv", ".tsv", ".xls", ".xlsx", ".parquet", ".arrow", ".yaml", ".yml", ".zip", ".pdf", ".docx"}
# Between records: white space, commas, comments, Markdown fences, the marks of joined files and DOS's end of file.
_GAP = re.compile(r"(?:[\s,\ufeff\u200b\x1a]+|(?://|#|```).*|/\*(?s:.*?)\*/)*")
# A string, to keep; or a comment or a trailing comma, which people type and JSON forbids.
_LOOSE = re.compile(r'("(?:[^"\\\n]|\\.)*")|//.*|/\*(?s:.*?)\*/|,(?=(?:\s|//.*\n)*[]}])')
_JSON_START = re.compile(r'(?:\[\s*)*\{\s*"')
_TURNS_START = re.compile(r'\[\s*\{\s*(?:"(?:content|value)"\s*:\s*"(?:[^"\\]|\\.)*"\s*,\s*)?"(?:role|from)"\s*:')


class DataError(ValueError):
    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}")


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decompressed and decoded, with Unix line ends. Unicode encodings are recognised; others must be named."""
    if _suffix(path) in _OTHER_SUFFIXES:
        raise ValueError(f"{path}: {_suffix(path)} files are not read; save the data as JSON, JSON Lines or plain text")
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path}: damaged gzip file: {error}") from error
    encoding = encoding or json.detect_encoding(data)
    try:
        text = _unix_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _unix_lines(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        cause = f"byte {error.object[error.start]:#04x} is not {encoding}; name the encoding, as in --encoding cp1252"
        raise DataError(path, line, cause) from error
    if "\0" in text:
        raise DataError(path, text.count("\n", 0, text.index("\0")) + 1, "a NUL byte: this is not a text file")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def is_json(path: Path, text: str) -> bool:
    return _suffix(path) in _JSON_SUFFIXES or bool(_JSON_START.match(text, _skip_gap(text, 0)))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f'the key "{key}" appears twice, with different values')
    return fields


class JsonValues:
    """The values of a JSON or JSON Lines file, whatever their indentation.

    Top-level arrays are opened, except an array of chat turns, which is one value.
    """

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
        self._start = self._end = 0
        self._line = 1
        self._tidied = False
        self._open_arrays: list[int] = []

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while (start := _skip_gap(text := self._text, self._end)) < len(text):
            self._line += text.count("\n", self._start, start)
            self._start, self._end = start, start + 1
            if text[start] == "[" and not _TURNS_START.match(text, start):
                self._open_arrays.append(self._line)
            elif text[start] == "]" and self._open_arrays:
                self._open_arrays.pop()
            else:
                yield self._line, self._decode()
        if self._open_arrays:
            raise DataError(self._path, self._open_arrays[-1], "this array is never closed; is the file cut short?")

    def lines_of(self, key: str, items: list[Any]) -> list[int]:
        """Where each of `items` starts. They are the array under `key` in the object that was last yielded."""
        source = self._text[self._start : self._end]
        for match in re.finditer(rf'"{re.escape(key)}"\s*:\s*(?=\[)', source):
            array, end = self._decoder.raw_decode(source, match.end())
            if array == items:
                before = self._line - 1 + source.count("\n", 0, match.end())
                return [before + line for line, _ in JsonValues(self._path, source[match.end() : end])]
        return [self._line] * len(items)

    def _decode(self) -> Any:
        try:
            value, self._end = self._decoder.raw_decode(self._text, self._start)
        except json.JSONDecodeError as error:
            if not self._tidied:
                # Blanks keep every position. Strict files never pay for this pass.
                self._text = _LOOSE.sub(lambda match: match[1] or re.sub(".", " ", match[0]), self._text)
                self._tidied = True
                return self._decode()
            found = self._text[error.pos : error.pos + 20].partition("\n")[0]
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            cause += f", near {found!r}" if found else ""
            raise DataError(self._path, self._line, f"invalid JSON: {cause}") from error
        except (ValueError, RecursionError) as error:
            raise DataError(self._path, self._line, str(error)) from error
        return value
