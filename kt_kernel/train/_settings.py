"""The settings of a training run. Each is declared once, and the flags, the YAML and run.json follow from that."""
# ruff: noqa: RUF009 (`option` returns a dataclass field, which copies its default)

from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from kt_kernel import _core
from kt_kernel.base._arguments import (
    checked,
    count,
    declared,
    filled,
    flag,
    fraction,
    list_of,
    not_negative,
    numbers,
    option,
    path,
    positive,
    whole,
)
from kt_kernel.checkpoint._hub_names import MODEL_HELP, model_name
from kt_kernel.config import LoadOptions
from kt_kernel.data._settings import DataSettings

# A model with random weights needs far larger steps than a pretrained one.
_DEMO_DEFAULTS: dict[str, Any] = {"learning_rate": 3e-3, "batch_size": 8, "epochs": 3.0}
_DPO_DEFAULTS: dict[str, Any] = {"learning_rate": 2e-5}
_WEIGHTS_DEFAULTS: dict[str, Any] = {"learning_rate": 1e-5}

_METHODS = ("lora", "full", "experts", "experts+lora")
_DTYPES = ("auto", "float32", "bfloat16")
_SCHEDULES = ("cosine", "linear", "constant")

_model = partial(option, group="model and data")
_results = partial(option, group="results", may_change=True)
_trained = partial(option, group="what is trained")
_of_experts = partial(_trained, methods=("experts", "experts+lora"))
_lora = partial(option, group="LoRA", methods=("lora", "experts+lora"))
_optimiser = partial(option, group="optimiser")
_length = partial(_optimiser, either="length", may_change=True)
_loading = partial(option, group="loading")
_names = list_of(filled)
_rank = checked(int, f"a rank from 1 to {_core.MAX_RANK}", lambda value: 0 < value <= _core.MAX_RANK)
_share = checked(float, "a share above 0, up to 1", lambda value: 0 < value <= 1)


@dataclass(frozen=True, kw_only=True)
class _ModelSettings:
    model: str = _model("", f"{MODEL_HELP} (default: a small demo model with random weights)", model_name)
    adapter: str | None = _model(
        None, "start from this adapter or run, on its base, and not from a new one", path, "FOLDER", methods=["lora"]
    )
    trust_remote_code: bool = _model(False, "run the model's own tokenizer code, as Kimi's needs", may_change=True)


@dataclass(frozen=True, kw_only=True)
class Settings(LoadOptions, DataSettings, _ModelSettings):
    """One field for each option of `kt-moe train`. An empty `model` means the demo's.

    A run that was stored before a setting existed resumes with its default. If that differs from what the run did,
    declare the setting with `earlier`.
    """

    dtype: str = _loading("auto", "of the dense layers; auto takes the faster on this CPU", choices=_DTYPES)
    device: str = _loading("cpu", "of the dense layers", choices=("cpu", "cuda"), may_change=True)
    beta: float = option(
        0.1, "how closely DPO keeps to where it began", positive, "X", group="what is learned", needs="dpo"
    )

    method: str = _trained("lora", "adapters; all weights; the experts'; or those and dense adapters", choices=_METHODS)
    layers: list[int] = _of_experts([], "only the experts of these layers, from 0", numbers, "N,N-N")
    experts: list[int] = _of_experts([], "only these experts of each layer", numbers, "N,N-N", either="experts")
    expert_share: float | None = _of_experts(
        None, "or the busiest, which get this share of the data's tokens", _share, "X", either="experts"
    )
    update_in_backward: bool = _trained(
        False, "hold no gradients, so no accumulation or clipping", methods=_METHODS[1:]
    )

    rank: int = _lora(16, "of the adapters on dense layers", _rank, "N")
    expert_rank: int | None = _lora(
        None, "on each expert (default: the rank / the experts a token, at least 2)", _rank, "N", methods=["lora"]
    )
    alpha: float | None = _lora(None, "scales each adapter by alpha / its rank (default: 2 x --rank)", positive, "X")
    dropout: float = _lora(0.0, "on the adapters' inputs (default: 0)", fraction, "X")
    target_modules: list[str] = _lora(["all-linear"], "names, and all-linear", _names, "A,B")
    exclude_modules: list[str] = _lora([], "names to leave out of those", _names, "A,B")
    rslora: bool = _lora(False, "scale by alpha / sqrt(rank)")
    skip_lora: bool = _lora(False, "freeze the experts' adapters and train the others", methods=["lora"])

    epochs: float = _length(1.0, "passes over the data", positive, "X")
    steps: int | None = _length(None, "or a number of optimiser steps", count, "N")
    batch_size: int = _optimiser(4, "examples in a forward pass", count, "N")
    accumulation: int = _optimiser(1, "batches in a step", count, "N")
    learning_rate: float = _optimiser(
        2e-4, "AdamW's peak rate; with --dpo 2e-05, and with a --method other than lora 1e-05", positive, "X"
    )
    schedule: str = _optimiser("cosine", "of the rate, after the warm-up", choices=_SCHEDULES)
    warmup: float = _optimiser(0.05, "share of the steps", fraction, "X")
    weight_decay: float = _optimiser(0.0, "(default: 0)", not_negative, "X")
    max_grad_norm: float = _optimiser(1.0, "0 turns clipping off", not_negative, "X")
    gradient_checkpointing: bool | None = _optimiser(
        None, "compute every layer again in backward, or none (default: as few as fit)", may_change=True
    )
    seed: int = _optimiser(0, "(default: 0)", whole, "N")

    save_steps: int = _results(100, "steps between checkpoints", count, "N")
    eval_steps: int | None = _results(
        None, "steps between evaluations (default: so many that evaluating adds under a tenth)", count, "N"
    )
    patience: int | None = _results(None, "stop after N evaluations in a row without a lower loss", count, "N")
    report_to: list[str] = _results([], "tensorboard, wandb, mlflow or another tracker", _names, "A,B")

    @property
    def has_adapters(self) -> bool:
        return "lora" in self.method

    @property
    def trains_weights(self) -> bool:
        return self.method != "lora"

    @property
    def trains_every_expert(self) -> bool:
        return self.trains_weights and not (self.layers or self.experts or self.expert_share)


@dataclass(frozen=True, kw_only=True)
class _Command(Settings):
    """With the options of one call, which a run does not keep."""

    output: str | None = _results(None, "for a new run (default: output/run-N)", filled, "FOLDER", either="folder")
    resume: str | None = _results(None, "continue that run, with its settings", filled, "FOLDER", either="folder")
    dry_run: bool = option(False, "show an example, the counts, the memory and the time; keep nothing")


OPTIONS = {name: one for name, one in declared(_Command).items() if one.scope != "enable"}


def new_settings(given: dict[str, Any]) -> Settings:
    defaults = _DEMO_DEFAULTS if not given.get("model") else _DPO_DEFAULTS if given.get("dpo") else {}
    if given.get("model") and given.get("method", "lora") != "lora":
        defaults = _WEIGHTS_DEFAULTS
    if given.get("update_in_backward"):
        defaults = defaults | {"max_grad_norm": 0.0}
    return _checked(replace(Settings(date=date.today().isoformat()), **defaults | given), given)


def stored_settings(stored: dict[str, Any], version: int) -> Settings:
    """From a run.json of that version."""
    earlier = {name: one.earlier for name, one in declared(Settings).items() if one.earlier is not ...}
    settings: dict[str, Any] = {"rules": version} | earlier | stored
    if "no_dense_kernels" in settings:
        settings["dense_kernels"] = not settings.pop("no_dense_kernels")
    return Settings(**settings)


def resumed_settings(saved: Settings, given: dict[str, Any]) -> Settings:
    free = {name for name, one in OPTIONS.items() if one.may_change}
    if saved.trains_weights:  # Each rank has an optimiser's state for its own experts.
        free.remove("expert_parallel")
    for name, value in given.items():
        if name not in free and value != (old := getattr(saved, name)) and (name, old) != ("date", None):
            raise ValueError(f"{flag(name)} cannot change on resume: the run began with {old!r}")
    return _checked(replace(replace(saved, steps=None) if "epochs" in given else saved, **given), given)


def _checked(settings: Settings, given: dict[str, Any]) -> Settings:
    for name, value in given.items():
        if (needed := OPTIONS[name].needs) and not getattr(settings, needed):
            raise ValueError(f"{flag(name)} needs {flag(needed)}")
        if value and (methods := OPTIONS[name].methods) and settings.method not in methods:
            raise ValueError(f"{flag(name)} needs --method {' or '.join(methods)}")
    for name in given.keys() & {"eval_steps", "patience"}:
        if not (settings.eval_fraction or settings.eval_data or settings.eval_split):
            raise ValueError(f"{flag(name)} needs held-out data, and --eval-fraction is 0")
        if settings.rules < 3:
            raise ValueError(f"{flag(name)} is not for a run of an earlier release, whose result is its last step")
    if settings.trains_every_expert and settings.weights not in ("auto", "bf16"):
        cause = f"--weights {settings.weights} is for frozen experts, as quantised weights cannot be trained"
        raise ValueError(f"{cause}: choose some with --method experts and --layers, --experts or --expert-share")
    if settings.trains_every_expert and settings.products == "int8":
        raise ValueError("--products int8 is for frozen, quantised experts, and this --method trains them all")
    if settings.update_in_backward and (settings.accumulation > 1 or settings.max_grad_norm):
        raise ValueError("--update-in-backward keeps no gradients: it takes neither --accumulation nor --max-grad-norm")
    if settings.dense_weights != "auto" and settings.trains_weights:
        raise ValueError("--dense-weights needs --method lora")
    if settings.gpu_experts and settings.device == "cpu":
        raise ValueError("--gpu-experts needs --device cuda")
    if settings.dpo and (settings.packing or settings.has_demo_data):
        raise ValueError("--dpo needs pairs of your own, from --data or --dataset, and does not go with --packing")
    return settings
