"""Where a run's adapter lies, and where its exports go by default."""

from pathlib import Path

from kt_kernel.train._folder import read_run


def locate_adapter(adapter: str, model: str | None) -> tuple[str, str | None]:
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


def export_place(adapter: str, layout: str) -> str:
    return beside(adapter, ".gguf" if layout == "gguf" else f"-{layout}")
