"""Settings and results in JSON files."""

import json
from pathlib import Path
from typing import Any

from kt_kernel.base._files import staged_file


def read_object(file: Path) -> dict[str, Any]:
    """The parser's own errors do not name the file."""
    try:
        value = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} cannot be used: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} cannot be used: it does not hold a JSON object")
    return value


def write_json(path: Path, value: object) -> None:
    with staged_file(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n")
