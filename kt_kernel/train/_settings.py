"""The settings of a training run."""

from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

# A model with random weights needs far larger steps than a pretrained one.
_DEMO_DEFAULTS: dict[str, Any] = {"learning_rate": 3e-3, "batch_size": 8, "epochs": 3.0}
_DPO_DEFAULTS: dict[str, Any] = {"learning_rate": 2e-5}
_WEIGHTS_DEFAULTS: dict[str, Any] = {"learning_rate": 1e-5}
_FREE_ON_RESUME = {"steps", "epochs", "save_steps", "threads", "pools", "gradient_checkpointing", "keep_experts"}
_FREE_ON_RESUME |= {"device", "gpu_experts", "expert_parallel", "packed_cache", "report_to", "trust_remote_code"}
_NEEDS = {"subset": "dataset", "split": "dataset", "eval_split": "dataset", "beta": "dpo"}
_NEEDS |= {"keep_experts": "gradient_checkpointing"}

METHODS = ("lora", "full", "experts", "experts+lora")
# The options that only some methods have.
_METHODS_OF = {
    **dict.fromkeys(("rank", "alpha", "dropout", "rslora"), ("lora", "experts+lora")),
    **dict.fromkeys(("target_modules", "exclude_modules"), ("lora", "experts+lora")),
    **dict.fromkeys(("skip_lora", "dpo", "gpu_experts"), ("lora",)),
    **dict.fromkeys(("layers", "experts", "expert_share"), ("experts", "experts+lora")),
    "update_in_backward": METHODS[1:],
}


@dataclass(frozen=True)
class Settings:
    """One field for each option of `kt-moe train`. An empty `model` means the demo's.

    `rules` has no option. It is the version of the run.json that a run began with, and a run keeps its examples.
    Under rules 1 they are made without regard to a turn's weight, its calls' form or what the template leaves out.
    Under rules 1 and 2, each part of a record has one key, and a chat ends where its template ends it.
    """

    model: str = ""
    trust_remote_code: bool = False
    data: list[str] = field(default_factory=list)
    dataset: str = ""
    subset: str | None = None
    split: str = "train"
    columns: dict[str, str] = field(default_factory=dict)
    eval_split: str | None = None
    eval_data: list[str] = field(default_factory=list)
    eval_fraction: float = 0.05
    encoding: str | None = None
    skip_bad_records: bool = False
    chat_template: str | None = None
    date: str | None = None
    max_length: int = 512
    rules: int = 3
    assistant_only: bool = True
    packing: bool = False
    dpo: bool = False
    beta: float = 0.1
    method: str = "lora"
    layers: list[int] = field(default_factory=list)
    experts: list[int] = field(default_factory=list)
    expert_share: float | None = None
    update_in_backward: bool = False
    rank: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    target_modules: list[str] = field(default_factory=lambda: ["all-linear"])
    exclude_modules: list[str] = field(default_factory=list)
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
    keep_experts: bool = False
    save_steps: int = 100
    report_to: list[str] = field(default_factory=list)
    seed: int = 0
    weights: str = "auto"
    products: str = "auto"
    dtype: str = "auto"
    dense_weights: str = "auto"
    no_dense_kernels: bool = False
    threads: int = 0
    pools: int = 0
    device: str = "cpu"
    gpu_experts: int = 0
    expert_parallel: bool = False
    packed_cache: str | None = None

    @property
    def has_demo_data(self) -> bool:
        return not self.data and not self.dataset

    @property
    def has_adapters(self) -> bool:
        return "lora" in self.method

    @property
    def trains_weights(self) -> bool:
        return self.method != "lora"

    @property
    def trains_every_expert(self) -> bool:
        return self.trains_weights and not (self.layers or self.experts or self.expert_share)


def new_settings(given: dict[str, Any]) -> Settings:
    defaults = _DEMO_DEFAULTS if not given.get("model") else _DPO_DEFAULTS if given.get("dpo") else {}
    if given.get("model") and given.get("method", "lora") != "lora":
        defaults = _WEIGHTS_DEFAULTS
    if given.get("update_in_backward"):
        defaults = defaults | {"max_grad_norm": 0.0}
    return _checked(replace(Settings(date=date.today().isoformat()), **defaults | given), given)


def resumed_settings(saved: Settings, given: dict[str, Any]) -> Settings:
    free = _FREE_ON_RESUME - {"expert_parallel"} if saved.trains_weights else _FREE_ON_RESUME  # each rank has a state
    for name, value in given.items():
        if name not in free and value != (old := getattr(saved, name)) and (name, old) != ("date", None):
            raise ValueError(f"{_option(name)} cannot change on resume: the run began with {old!r}")
    return _checked(replace(replace(saved, steps=None) if "epochs" in given else saved, **given), given)


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _checked(settings: Settings, given: dict[str, Any]) -> Settings:
    for name, needed in _NEEDS.items():
        if name in given and not getattr(settings, needed):
            raise ValueError(f"{_option(name)} needs {_option(needed)}")
    for name, methods in _METHODS_OF.items():
        if given.get(name) and settings.method not in methods:
            raise ValueError(f"{_option(name)} needs --method {' or '.join(methods)}")
    if settings.trains_every_expert and settings.weights not in ("auto", "bf16"):
        cause = f"--weights {settings.weights} is for frozen experts, as quantised weights cannot be trained"
        raise ValueError(f"{cause}: choose some with --method experts and --layers, --experts or --expert-share")
    if settings.trains_every_expert and settings.products == "int8":
        raise ValueError("--products int8 is for frozen, quantised experts, and this --method trains them all")
    if settings.update_in_backward and (settings.accumulation > 1 or settings.max_grad_norm):
        raise ValueError("--update-in-backward keeps no gradients: it takes neither --accumulation nor --max-grad-norm")
    if settings.dense_weights != "auto" and (settings.no_dense_kernels or settings.trains_weights):
        raise ValueError("--dense-weights needs --method lora, and does not go with --no-dense-kernels")
    if settings.gpu_experts and settings.device == "cpu":
        raise ValueError("--gpu-experts needs --device cuda")
    if settings.dpo and (settings.packing or settings.has_demo_data):
        raise ValueError("--dpo needs pairs of your own, from --data or --dataset, and does not go with --packing")
    return settings
