"""The settings of a training run, and the folder that keeps them."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kt_kernel.cli._report import write_json

_VERSION = 1
_RUNS = Path("output")
# A model with random weights needs far larger steps than a pretrained one.
_DEMO_DEFAULTS: dict[str, Any] = {"learning_rate": 3e-3, "batch_size": 8, "epochs": 3.0}
_FREE_ON_RESUME = {"steps", "epochs", "save_steps", "threads", "pools", "gradient_checkpointing"}
_FREE_ON_RESUME |= {"device", "gpu_experts", "expert_parallel", "packed_cache"}


@dataclass(frozen=True)
class Settings:
    """One field for each option of `kt-moe train`. An empty `model` or `data` means the demo's."""

    model: str = ""
    data: list[str] = field(default_factory=list)
    eval_data: list[str] = field(default_factory=list)
    eval_fraction: float = 0.05
    encoding: str | None = None
    skip_bad_records: bool = False
    chat_template: str | None = None
    max_length: int = 512
    rank: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    target_modules: list[str] = field(default_factory=lambda: ["all-linear"])
    rslora: bool = False
    skip_lora: bool = False
    epochs: float = 1.0
    steps: int | None = None
    batch_size: int = 4
    accumulation: int = 1
    learning_rate: float = 2e-4
    schedule: str = "cosine"
    warmup: float = 0.05
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    gradient_checkpointing: bool = False
    save_steps: int = 100
    seed: int = 0
    weights: str = "auto"
    dtype: str = "auto"
    threads: int = 0
    pools: int = 0
    device: str = "cpu"
    gpu_experts: int = 0
    expert_parallel: bool = False
    packed_cache: str | None = None


@dataclass
class Run:
    """`digest` identifies the examples; `loss_before` is the held-out loss before the first step."""

    folder: Path
    settings: Settings
    digest: str | None = None
    loss_before: float | None = None
    ranks: int = 1

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    def save(self) -> None:
        state = {"settings": asdict(self.settings), "digest": self.digest, "loss_before": self.loss_before}
        write_json(self.folder / "run.json", {"version": _VERSION, "ranks": self.ranks, **state})

    def last_checkpoint(self) -> tuple[int, Path] | None:
        """The newest whole one, and its step. The trainer writes its state last, so a killed save lacks it."""
        whole = []
        for state in self.checkpoints.glob("checkpoint-*/trainer_state.json"):
            try:
                whole.append((json.loads(state.read_text())["global_step"], state.parent))
            except json.JSONDecodeError:
                continue
        return max(whole, default=None)


def open_run(given: dict[str, Any]) -> Run:
    """`given` holds only the options that the user typed. Nothing is written."""
    given = dict(given)
    output, resume = given.pop("output", None), given.pop("resume", None)
    if resume:
        return _resumed(Path(resume), given)
    folder = Path(output) if output else _next_folder()
    if (folder / "run.json").exists():
        raise ValueError(f"{folder} already holds a run: continue it with --resume {folder}, or change --output")
    for name in ("adapter", "checkpoints"):
        if (folder / name).exists():
            raise ValueError(f"{folder / name} would be overwritten: change --output")
    return Run(folder, Settings(**({} if given.get("model") else _DEMO_DEFAULTS) | given))


def _next_folder() -> Path:
    numbers = [int(match[1]) for path in _RUNS.glob("run-*") if (match := re.fullmatch(r"run-(\d+)", path.name))]
    return _RUNS / f"run-{max(numbers, default=0) + 1}"


def _resumed(folder: Path, given: dict[str, Any]) -> Run:
    path = folder / "run.json"
    if not path.is_file():
        raise ValueError(f"{folder} holds no run to resume: it has no run.json")
    try:
        saved = json.loads(path.read_text())
        if saved["version"] != _VERSION:
            raise ValueError(f"{path} has version {saved['version']}, and this kt-moe reads version {_VERSION}")
        settings = Settings(**saved["settings"])
        run = Run(folder, settings, saved["digest"], saved["loss_before"], saved.get("ranks", 1))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    for name, value in given.items():
        if name not in _FREE_ON_RESUME and value != getattr(settings, name):
            option = name.replace("_", "-")
            raise ValueError(f"--{option} cannot change on resume: the run began with {getattr(settings, name)!r}")
    if "epochs" in given:
        given["steps"] = None
    run.settings = replace(settings, **given)
    return run
