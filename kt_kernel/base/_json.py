"""Settings in JSON files that others wrote."""

import json
from pathlib import Path
from typing import Any


def read_object(file: Path) -> dict[str, Any]:
    """The parser's own errors do not name the file."""
    try:
        value = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} cannot be used: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} cannot be used: it does not hold a JSON object")
    return value
