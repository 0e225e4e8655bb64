"""How the commands print: labelled lines, counts, sizes and tables."""

import os
from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate


def say(label: str, text: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, one process speaks for all.
        print(f"{label:<14}{text}", flush=True)


class Tally:
    """Counts what befell records, and remembers the first of each kind."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, object] = {}

    def add(self, fate: str, where: object) -> None:
        self._counts[fate] += 1
        self._firsts.setdefault(fate, where)

    def print(self) -> None:
        for fate, count in self._counts.items():
            say("", f"{count:,} {fate}; the first is {self._firsts[fate]}")


def as_argument(path: os.PathLike[str]) -> str:
    """For a command that we print, where the path must not be taken for an option."""
    return f"./{path}" if os.fspath(path).startswith("-") else os.fspath(path)


def size(count: float) -> str:
    unit, scale = next(((u, s) for u, s in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= s), ("kB", 1e3))
    return f"{count / scale:.1f} {unit}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are aligned left, and the figures after them right.

    A cell may hold a user's text. It is never read as a number, and its control characters are printed as escapes.
    """
    cells = [[text if text.isprintable() else ascii(text) for text in map(str, row)] for row in rows]
    sides = ["left"] * text_columns + ["right"] * (len(header) - text_columns)
    print(f"\n{tabulate(cells, header, disable_numparse=True, colalign=sides)}\n", flush=True)
