"""The load options, declared once. The functions, the commands, the YAML, run.json and the plug-ins all read these."""
# ruff: noqa: RUF009 (`option` returns a dataclass field, which copies its default)

import inspect
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial, wraps
from numbers import Integral, Real
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from kt_kernel.base._arguments import Option, OptionsDecorator, count, declared, option, path, positive, whole_or_auto

# The formats to which float weights can be quantised: the type of a scale, and the rows and columns that share one.
# Zero columns stand for a whole row.
WEIGHT_FORMATS = {
    "bf16": ("bfloat16", 1, 0),
    "fp8": ("float32", 128, 128),
    "int8": ("bfloat16", 1, 0),
    "int4": ("bfloat16", 1, 32),
    "mxfp4": ("e8m0", 1, 32),
}
PRODUCTS = ("auto", "int8")

_WEIGHTS = ("auto", *WEIGHT_FORMATS)
_QUANTISED = tuple(name for name in _WEIGHTS if name != "bf16")
_option = partial(option, group="loading")
_placement = partial(_option, may_change=True)  # These change the speed and the memory of a run, and not its model.
_training = partial(_placement, scope="training")


@dataclass(frozen=True)
class LoadOptions:
    """To add an option, declare it here and read it from `experts.options`, or from the `options` of `load`."""

    weights: str = _option("auto", "the experts' format in memory; auto keeps the checkpoint's", choices=_WEIGHTS)
    threads: int | None = _placement(None, "threads in all (default: one for each usable core)", count, "N")
    pools: int | None = _placement(None, "tensor-parallel pools (default: one for each NUMA node)", count, "N")
    gpu_experts: int | Literal["auto"] = _training(
        0, "experts of each layer that stay on the GPU; auto streams them", whole_or_auto, "N|auto", methods=["lora"]
    )
    _: KW_ONLY
    expert_parallel: bool = _training(False, "under torchrun, each process holds its share of the experts")
    packed_cache: str | os.PathLike[str] | bool | None = _placement(
        None, "a folder for packed experts, which processes and runs share", path, "FOLDER"
    )
    memory: float | None = _placement(
        None, "the most memory that the process may take (default: all that is free)", positive, "GB"
    )
    adapt_experts: bool = _option(True, "let the target_modules of a LoraConfig reach the experts", scope="enable")
    dense_kernels: bool = _option(True, "run the other layers on our kernels too, and not in PyTorch", earlier=False)
    dense_weights: str = _option(
        "auto", "the dense linear layers' format; auto keeps the checkpoint's", choices=_QUANTISED
    )
    keep_experts: bool = _training(
        False, "under gradient checkpointing, compute the experts only once", needs="gradient_checkpointing"
    )
    products: str = _option(
        "auto",
        "int8 multiplies quantised weights, except FP8, in 8 bits: less exact, for VNNI or AMX",
        choices=PRODUCTS,
    )

    def __post_init__(self) -> None:
        for one in fields(LoadOptions):
            vars(self)[one.name] = _checked(one.name, one.type, one.metadata["option"], getattr(self, one.name))
        if self.dense_weights != "auto" and not self.dense_kernels:
            cause = "dense_weights needs the dense kernels"
            raise ValueError(f"{cause}, which dense_kernels=False and --no-dense-kernels turn off")


def _checked(name: str, annotation: object, declaration: Option, value: Any) -> object:
    """A value that was given in Python or in JSON. NumPy's numbers become Python's."""
    kinds: tuple[Any, ...] = tuple(get_origin(kind) or kind for kind in get_args(annotation) or [annotation])
    if declaration.choices:
        is_valid, wanted = value in declaration.choices, f"one of {', '.join(declaration.choices)}"
    elif (is_whole := int in kinds) or float in kinds:
        is_number = isinstance(value, Integral if is_whole else Real) and not isinstance(value, bool)
        names = [name for kind in get_args(annotation) if get_origin(kind) is Literal for name in get_args(kind)]
        is_valid = value >= 0 if is_number else value in (None, *names)
        wanted = ", or ".join([f"a {'whole ' * is_whole}number that is not negative", *map(repr, names)])
        value = kinds[0](value) if is_valid and is_number else value
    else:
        words: dict[type, str] = {bool: "True or False", str: "a string", os.PathLike: "a path", NoneType: "None"}
        is_valid = isinstance(value, kinds)
        wanted = ", or ".join(words.get(kind, kind.__name__) for kind in kinds)
    if not is_valid:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return value


def load_options(*scopes: str) -> dict[str, Option]:
    """Those that every way of loading a model has, and those of these scopes."""
    return {name: one for name, one in declared(LoadOptions).items() if one.scope in ("any", *scopes)}


def load_keywords(holder: object) -> dict[str, Any]:
    """The keywords for `from_pretrained` among the attributes of a run's settings, or of a parsed command line."""
    return {name: value for name, value in vars(holder).items() if name in load_options("training")}


def takes_options(kind: type[LoadOptions], *scopes: str) -> OptionsDecorator:
    """Replaces a function's parameter `options` with the load options, which reach it as one checked `kind`."""
    taken = load_options(*scopes)
    added = [one for one in inspect.signature(LoadOptions).parameters.values() if one.name in taken]
    added = [one.replace(default=taken[one.name].default) for one in added]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        inner = inspect.signature(function)
        own, at = list(inner.parameters.values()), list(inner.parameters).index("options")
        signature = inner.replace(parameters=[*own[:at], *added, *own[at + 1 :]])

        @wraps(function)
        def with_options(*args: object, **kwargs: object) -> object:
            given = signature.bind(*args, **kwargs).arguments
            options = kind(**{name: given[name] for name in taken if name in given})
            others = given.get(own[-1].name, {})  # These are the function's own **keywords, if it has any.
            return function(*(given[one.name] for one in own[:at]), options, **others)

        helps = "".join(f"\n    {name}: {one.help}" for name, one in taken.items())
        with_options.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{helps}"
        vars(with_options)["__signature__"] = signature
        return with_options

    return decorate
