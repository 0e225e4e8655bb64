"""JSON as people save it, of any size. Every value keeps its line, for error messages.

The JSON reader of `datasets` gives no lines, holds a whole array in memory, and turns "2024-01-02" into a date.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import jsonc

from kt_kernel.data._limits import DEEPEST, LONGEST, TOO_DEEP, TOO_LONG, DataError, Place
from kt_kernel.data._records import is_record

_AHEAD = LONGEST + 2**16
_NEVER_CLOSED = "is never closed; is the file cut short, or is a quote or a bracket missing?"
_STRING = r'"[^"\\]*(?:\\(?s:.)[^"\\]*)*'
# Between records: white space, commas, comments, Markdown fences, the marks of joined files and DOS's end of file.
_GAP = re.compile(r"(?:[\s,\ufeff\u200b\x1a]+|(?://|#|```).*|/\*(?s:.*?)\*/)*")
# A string, a comment, a number or word, or one other character. A lone `"` or `/*` is never closed.
_TOKEN = re.compile(rf'{_STRING}"|//.*|/\*(?s:.*?)\*/|/\*|[\w.+-]+|\S')
_NESTING = {"[": 1, "{": 1, "]": -1, "}": -1}
_JSON_START = re.compile(r'[\[\s]*\{\s*"')
TURNS_START = re.compile(rf'\[\s*\{{\s*(?:"(?:content|value)"\s*:\s*{_STRING}"\s*,\s*)?"(?:role|from)"\s*:')


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def starts_as_json(text: str) -> bool:
    return bool(_JSON_START.match(text, _skip_gap(text, 0)))


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f'the key "{key}" appears twice, with different values')
    return fields


def _holds_records(items: object) -> bool:
    return isinstance(items, list) and any(map(is_record, items)) and all(isinstance(item, dict) for item in items)


class _Unclosed(DataError):
    """A value does not end within the limit of a record's length."""


class JsonValues:
    """The records of a JSON or JSON Lines file, whatever their indentation.

    Top-level arrays are opened, except an array of chat turns, which is one value. So are wrappers: {"data": [...]}.
    """

    def __init__(self, source: str, chunks: Iterator[str]) -> None:
        self._chunks, self._has_more = chunks, True
        self._text = ""  # A window, which reaches further past `_at` than a record may.
        self._at, self._place = 0, Place(source, 1)

    def __iter__(self) -> Iterator[tuple[Place, object]]:
        while self._peek():
            yield from self._values(depth=1)

    def _values(self, depth: int) -> Iterator[tuple[Place, object]]:
        """Of the next value."""
        place = self._place
        if self._text[self._at] == "[" and not TURNS_START.match(self._text, self._at):
            if depth > DEEPEST:
                raise DataError(place, TOO_DEEP)
            for _ in self._parts("]"):
                yield from self._values(depth + 1)
            return
        try:
            value, end = self._decode(self._at)
        except _Unclosed as error:
            if self._text[self._at] != "{":
                raise
            yield from self._unwrap([], error)
            return
        is_wrapper = isinstance(value, dict) and not is_record(value)
        if is_wrapper and (lists := [key for key, items in value.items() if _holds_records(items)]):
            yield from self._unwrap(lists, DataError(place, TOO_LONG))
        else:
            self._move(end)
            yield place, value

    def _unwrap(self, lists: list[str], otherwise: DataError) -> Iterator[tuple[Place, object]]:
        """`lists` are the keys that are known to hold records. The first item of any other list decides for it.

        `otherwise` is raised if the object turns out to be no wrapper.
        """
        place, found = self._place, []
        for _ in self._parts("}"):
            key = self._take()
            if not isinstance(key, str) or self._peek() != ":":
                raise DataError(self._place, 'invalid JSON: a key and ":" are expected')
            if is_record({key: None}):
                raise otherwise
            self._move(self._at + 1)
            if self._peek() != "[" or not (key in lists if lists else self._first_item_is_record()):
                self._take()
                continue
            found.append(key)
            if len(named := lists or found) > 1:
                raise DataError(place, f"several lists of records ({', '.join(named)}); save each in its own file")
            for _ in self._parts("]"):
                yield self._place, self._take()
        if not found:
            raise otherwise

    def _first_item_is_record(self) -> bool:
        start = _skip_gap(self._text, self._at + 1)
        return self._text.startswith("{", start) and is_record(self._decode(start)[0])

    def _parts(self, closer: str) -> Iterator[None]:
        """Enters an array or object, and stops before each of its parts."""
        place = self._place
        self._move(self._at + 1)
        while (found := self._peek()) != closer:
            if not found:
                raise DataError(place, f"this array or object {_NEVER_CLOSED}")
            yield
        self._move(self._at + 1)

    def _move(self, position: int) -> None:
        source, line, _ = self._place
        self._place, self._at = Place(source, line + self._text.count("\n", self._at, position)), position
        if self._has_more and len(self._text) - position <= _AHEAD:
            parts, length = [self._text[position:]], 0
            while length <= _AHEAD and (chunk := next(self._chunks, None)) is not None:
                parts.append(chunk)
                length += len(chunk)
            self._text, self._at, self._has_more = "".join(parts), 0, length > _AHEAD

    def _peek(self) -> str:
        """Moves to the next character that counts. Empty at the end of the file."""
        self._move(self._at)
        if (start := _skip_gap(self._text, self._at)) - self._at > LONGEST:
            raise DataError(self._place, TOO_LONG)
        self._move(start)
        return self._text[self._at : self._at + 1]

    def _take(self) -> Any:
        value, end = self._decode(self._at)
        self._move(end)
        return value

    def _end(self, start: int) -> int:
        """Of the value at `start`. The parser takes one whole value, and does not tell where it ends."""
        depth = 0
        for token in _TOKEN.finditer(self._text, start):
            if token.end() - start > LONGEST or token[0] in ('"', "/*"):
                break
            if (depth := depth + _NESTING.get(token[0], 0)) <= 0:
                return token.end()
        cause = f"{TOO_LONG}, or" if len(self._text) - start > LONGEST else "invalid JSON: the record"
        raise _Unclosed(self._place, TOO_DEEP if depth > DEEPEST else f"{cause} {_NEVER_CLOSED}")

    def _decode(self, start: int) -> tuple[Any, int]:
        end = self._end(start)
        try:
            return jsonc.loads(self._text[start:end], object_pairs_hook=_without_repeats, strict=False), end
        except json.JSONDecodeError as error:  # Its lines do not count those that went with a comment.
            found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
            where = f"near line {self._place.number + error.lineno - 1}, at {found!r}"
            raise DataError(self._place, f"invalid JSON: {error.msg.removesuffix(' at')} {where}") from error
        except (ValueError, RecursionError) as error:
            raise DataError(self._place, TOO_DEEP if isinstance(error, RecursionError) else str(error)) from None
