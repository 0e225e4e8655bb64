"""How large a record may be, and errors that say where a record is."""

from typing import NamedTuple

LONGEST, DEEPEST = 10_000_000, 100
TOO_LONG = f"the record is longer than the limit of {LONGEST:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {DEEPEST} levels"


class Place(NamedTuple):
    source: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


class DataError(ValueError):
    def __init__(self, place: Place, cause: str) -> None:
        super().__init__(f"{place}: {cause}")


def within_limits(value: object) -> object:
    level, length = [value], 0
    for _ in range(DEEPEST + 1):
        length += sum(len(item) for item in level if isinstance(item, str))
        if length > LONGEST:
            raise ValueError(TOO_LONG)
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nests:
            return value
        level = [item for nest in nests for item in nest]
    raise ValueError(TOO_DEEP)
