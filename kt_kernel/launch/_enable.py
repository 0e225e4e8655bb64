"""`enable`. Nothing heavy is imported before a model loads: `patch_loading` may run in the midst of importing PEFT."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kt_kernel.config import LoadOptions, load_options, takes_options
from kt_kernel.integrations._patches import Patch

OPTIONS_VARIABLE = "KT_MOE_OPTIONS"  # a JSON object with the arguments of `enable`

_options: dict[str, Any] | None = None


def patch_loading(options: dict[str, Any]) -> None:
    global _options
    is_first, _options = _options is None, options
    if is_first:
        Patch.LOAD_MODEL.install(_from_pretrained)
        Patch.READ_CONFIG.install(_get_config_dict)


def _get_config_dict(stock: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> object:
    """The Auto classes choose between transformers' code and a checkpoint's by what this returns."""
    from kt_kernel.models._configs import blaming_config, mentions_experts, native_settings, require_sane

    settings, rest = stock(cls, *args, **kwargs)
    if mentions_experts(settings):
        with blaming_config(str(args[0] if args else kwargs["pretrained_model_name_or_path"])):
            require_sane(settings)
    return native_settings(settings) or settings, rest


def _from_pretrained(stock: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> object:
    from kt_kernel.integrations._enabled_loading import from_pretrained

    return from_pretrained(stock, _options or {}, cls, *args, **kwargs)


@takes_options(LoadOptions, "training", "enable")
def enable(options: LoadOptions) -> None:
    """From now on, transformers' own `from_pretrained` gives a MoE model packed experts, and leaves others alone.

    A later call replaces the options.
    """
    patch_loading(vars(options))


def options_from_environment() -> dict[str, Any]:
    text = os.environ.get(OPTIONS_VARIABLE) or "{}"
    try:
        given = dict(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError(f"{OPTIONS_VARIABLE} must be a JSON object, not {text!r}") from None
    if unknown := given.keys() - load_options("training", "enable").keys():
        raise ValueError(f"{OPTIONS_VARIABLE} names {min(unknown)}, which is not an option of kt_kernel.enable")
    return given


def environment(options: dict[str, object]) -> dict[str, str]:
    """This process's, but such that every Python started in it runs as after `enable(**options)`."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), OPTIONS_VARIABLE: json.dumps(options)}
