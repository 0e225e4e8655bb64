"""The `kt-moe` command."""

import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext

from kt_kernel.checkpoint._hub_names import gguf_by_name
from kt_kernel.cli._options import build_parser
from kt_kernel.cli._warnings import plain_warnings

_READ_A_LOCAL_MODEL = ("inspect", "verify", "bench")
_EXPECTED = (ValueError, OSError, MemoryError, RuntimeError, ImportError)


def _one_line(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"this command needs the package {error.name}, which is not installed"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    cause = " ".join(str(error).split())
    cause = cause if len(cause) < 600 else f"{cause[:600]}..."
    return cause if cause and isinstance(error, _EXPECTED) else f"{type(error).__name__}: {cause} (see --traceback)"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a failed check, 2 for an error, 130 after an interruption."""
    options = build_parser().parse_args(argv)
    command, show_traceback = vars(options).pop("command"), vars(options).pop("traceback")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report every run.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # `datasets` would report a folder of the user's own.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own reserves 1 GB, which `ulimit -v` counts.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Paths and tokens, on a terminal that only has ASCII.
    try:
        with nullcontext() if show_traceback or sys.warnoptions else plain_warnings(f"kt-moe {command}"):
            if command in _READ_A_LOCAL_MODEL and options.model and gguf_by_name(options.model):
                from kt_kernel.checkpoint._open import open_checkpoint

                options.model = open_checkpoint(options.model).name
            # Imported late: transformers and TRL take seconds, and not every command needs them.
            return importlib.import_module(f"kt_kernel.cli._{command}").run(options)
    except KeyboardInterrupt:
        print(f"kt-moe {command}: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if show_traceback:
            traceback.print_exc()
        print(f"kt-moe {command}: {_one_line(error)}", file=sys.stderr)
        return 2
