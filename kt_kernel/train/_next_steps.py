"""Tells the user what can be done with an adapter, in commands that can be pasted."""

import csv
import io
import shlex
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from peft import PeftModel
from torch import nn

from kt_kernel.adapters._targets import resolve
from kt_kernel.base._files import require_empty
from kt_kernel.base._printing import as_argument, say
from kt_kernel.export._folders import require_replaceable_folder
from kt_kernel.export._gguf import require_replaceable_file
from kt_kernel.export._merge import tied_experts
from kt_kernel.export._servers import SERVERS, ruled_out
from kt_kernel.train._folder import beside, export_place
from kt_kernel.train._settings import Settings


def say_command(label: str, *words: object) -> None:
    say(label, shlex.join(map(str, words)))


def _ruled_out(model: PeftModel) -> dict[str, str]:
    base = model.get_base_model()
    return ruled_out(base, resolve(base, model.active_peft_config, modules_reach_experts=False))


def say_servers(model: PeftModel) -> None:
    """Which of them the model's adapter can be exported to."""
    reasons = _ruled_out(model)
    served = ", ".join(server for layout, server in SERVERS.items() if layout not in reasons)
    say("exports to", served or "no server")
    for layout, reason in reasons.items():
        say("ruled out", f"{SERVERS[layout]}: {reason}")


def _free_output(default: str, require_free: Callable[[Path], None]) -> tuple[str, ...]:
    """No option, unless the default place is taken, as by what was made before a run was resumed."""
    path = Path(default)
    for number in count(2):
        with suppress(FileExistsError, IsADirectoryError):
            require_free(path)
            break
        path = Path(default).with_stem(f"{Path(default).stem}-{number}")
    return () if path == Path(default) else (f"--output={path}",)


def _layout_options(settings: Settings) -> list[str]:
    """Those with which `eval` reads a file like the run's. A line break in a column's name would end the command."""
    csv.writer(text := io.StringIO(), lineterminator="").writerow(map("=".join, settings.columns.items()))
    has_columns = bool(settings.columns) and text.getvalue().isprintable()
    return ["--dpo"] * settings.dpo + ["--columns", text.getvalue()] * has_columns


def next_commands(name: str, model: nn.Module, settings: Settings) -> dict[str, list[str]]:
    """By label, those that will work on the adapter or the model that is saved as `name`."""
    trust = ["--trust-remote-code"] * settings.trust_remote_code
    commands = {
        "score it": ["kt-moe", "eval", name, "--data", "FILE", *_layout_options(settings), *trust],
        "try it": ["kt-moe", "chat", name, *trust],
    }
    if isinstance(model, PeftModel):
        reasons = _ruled_out(model)
        if layout := next((layout for layout in SERVERS if layout not in reasons), None):
            commands["export it"] = ["kt-moe", "export", name, "--to", layout]
        if not tied_experts(model.get_base_model()):
            commands["or merge it"] = ["kt-moe", "merge", name]
    return commands


def say_next_commands(result: Path, model: nn.Module, settings: Settings) -> None:
    name = as_argument(result)
    for label, words in next_commands(name, model, settings).items():
        if words[1] == "export":
            is_free = require_replaceable_file if words[-1] == "gguf" else require_replaceable_folder
            words += _free_output(export_place(name, words[-1]), is_free)
        elif words[1] == "merge":
            words += _free_output(beside(name, "-merged"), require_empty)
        say_command(label, *words)
