"""Tables of text, as spreadsheets save them.

The CSV reader of `datasets` gives no lines, bounds no cell, and turns "007" into 7 and "None" into nothing.
"""

import csv
import json
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from kt_kernel.base._printing import Tally
from kt_kernel.data._json import TURNS_START
from kt_kernel.data._limits import LONGEST, TOO_LONG, DataError, Place
from kt_kernel.data._records import Layouts

_HEADER_WITHIN, _LONGEST_HEADER = 20, 100_000
# A spreadsheet shows none of these, and each gives other tokens.
_UNSEEN: dict[str, Callable[[str], bool]] = {
    "white space around a cell": lambda cell: cell != cell.strip(),
    "no-break spaces": lambda cell: "\xa0" in cell,
    "accents stored apart from their letters": lambda cell: not unicodedata.is_normalized("NFC", cell),
}


def _find_header(source: str, text: str, layouts: Layouts) -> tuple[int, str, list[str]]:
    """The first line that names the columns of a layout: its number, its separator and its cells."""
    separators = "\t,;|" if ".tsv" in source[-7:].lower() else ",\t;|"  # A single column shows none.
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN], 1):
        for separator in separators:
            names = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True), [])
            if layouts.suffice(names):
                return number, separator, names
    cause = f"no header names the columns of a layout; the file begins {text.lstrip()[:80]!r}"
    raise DataError(Place(source, 1), f"{cause}; add a header, or name the columns with --columns")


def _value(cell: str) -> object:
    if TURNS_START.match(cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell or None


class CsvRows:
    """A row with too many cells is given as the error that it deserves."""

    def __init__(self, source: str, chunks: Iterator[str], layouts: Layouts, tally: Tally) -> None:
        self._chunks, self._layouts, self._tally = chunks, layouts, tally
        self._place, self._length = Place(source, 1), 0  # of the row that is being read

    def _lines(self, first: str) -> Iterator[str]:
        rest = ""
        for chunk in chain([first], self._chunks, ["\n"]):
            *lines, rest = (rest + chunk).split("\n")
            for line in lines:
                self._length += len(line) + 1
                if self._length > LONGEST:
                    raise DataError(self._place, TOO_LONG)
                yield line + "\n"
            if len(rest) > LONGEST:
                raise DataError(self._place, TOO_LONG)

    def __iter__(self) -> Iterator[tuple[Place, object]]:
        source, first = self._place.source, next(self._chunks)
        if not first.strip():
            return
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST))
        header_line, separator, names = _find_header(source, first, self._layouts)
        lines = self._lines(first)
        *titles, header = (next(lines) for _ in range(header_line))
        for number, title in enumerate(titles, 1):
            if title.strip(f"{separator} \n"):
                self._tally.add("left out, as they stand above the header", Place(source, number))
        read = [name for name in names if self._layouts.reads(name)]
        if len(set(read)) < len(read):
            raise DataError(Place(source, header_line), "two columns have the same name")
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
        while True:
            self._place, self._length = Place(source, header_line + rows.line_num + 1), 0
            try:
                cells = next(rows, None)
            except csv.Error as error:
                cause = f'invalid CSV: {error}; is a quote (") left open, or not doubled inside a cell?'
                raise DataError(self._place, cause) from error
            if cells is None:
                return
            if cells != names and any(map(str.strip, cells)):  # Joined files repeat their header.
                yield self._place, self._row(names, cells, separator)

    def _row(self, names: list[str], cells: list[str], separator: str) -> dict[str, object] | ValueError:
        if any(map(str.strip, cells[len(names) :])):
            cause = f"{len(cells)} cells under {len(names)} names: a cell that holds {separator!r} needs quotes"
            return ValueError(cause)
        if cells[0].startswith("```") and len(cells) == 1 and "\n" not in cells[0]:
            return ValueError("a Markdown fence is no row")
        row = dict(zip(names, cells, strict=False))
        for oddity, has_it in _UNSEEN.items():
            if any(has_it(cell) for name, cell in row.items() if self._layouts.reads(name)):
                self._tally.add(f"with {oddity}, learned as written", self._place)
        return dict.fromkeys(names) | {name: _value(cell) for name, cell in row.items()}
