"""The `kt-moe` command."""

import importlib
import inspect
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from functools import partial

from kt_kernel.checkpoint._hub_names import gguf_by_name
from kt_kernel.cli._options import build_parser

_SHOWN = ("kt_kernel", "huggingface_hub")  # The Hub's client warns of a full disk, for one.
_READ_A_LOCAL_MODEL = ("verify", "bench")
_EXPECTED = (ValueError, OSError, MemoryError, RuntimeError, ImportError)


def _warning_package() -> str:
    """The file that a warning names will not do, since that is often a caller's."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "warnings", "_py_warnings"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""


def _show_warning(command: str, message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    """As one line. Those of other libraries speak of calls that we make, which the user cannot change."""
    if _warning_package() in _SHOWN and not issubclass(category, DeprecationWarning | FutureWarning):
        print(f"kt-moe {command}: warning: {' '.join(str(message).split())}", file=sys.stderr, flush=True)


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
    usual_showwarning = warnings.showwarning
    if not show_traceback and not sys.warnoptions:
        warnings.showwarning = partial(_show_warning, command)
    try:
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
    finally:
        warnings.showwarning = usual_showwarning
