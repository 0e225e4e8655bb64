"""Finds the adapter that a command is given, and says what can be done with one."""

import shlex
from pathlib import Path
from typing import Any

from kt_kernel.cli._report import say
from kt_kernel.cli.training._folder import read_run
from kt_kernel.formats.gguf._names import ARCHITECTURES


def locate(adapter: str, model: str | None) -> tuple[str, str | None]:
    """A run's folder stands for its adapter. Also gives the commit on the Hub that the run's base was taken from."""
    path = Path(adapter)
    if (path / "run.json").is_file() and not (path := path / "adapter").is_dir():
        raise ValueError(f"the run in {adapter} has no adapter: it has not finished, or it trained the whole model")
    if model is not None or not (path.parent / "run.json").is_file():
        return str(path), None
    return str(path), read_run({"resume": path.parent}).revision


def beside(adapter: str, ending: str) -> str:
    """A default place for what is made from an adapter: in the current folder, if that is on the Hub."""
    path = Path(adapter)
    return f"{path.resolve() if path.name in ('', '..') else path if path.is_dir() else path.name}{ending}"


def say_command(label: str, *words: object) -> None:
    say(label, shlex.join(map(str, words)))


def say_next_commands(adapter: Path, model: Any) -> None:
    has_gguf_layout = model.config.model_type in ARCHITECTURES
    name = f"./{adapter}" if str(adapter).startswith("-") else adapter
    say_command("try it", "kt-moe", "chat", name)
    say_command("export it", "kt-moe", "export", name, "--to", "gguf" if has_gguf_layout else "vllm")
    say_command("or merge it", "kt-moe", "merge", name)
