"""The adapters of a run."""

from typing import Any

import peft

from kt_kernel.adapters._lora_layer import Extras
from kt_kernel.adapters._targets import as_config
from kt_kernel.base._report import say
from kt_kernel.train._adapters import say_servers
from kt_kernel.train._settings import Settings
from kt_kernel.train._targets import choose_targets, lora_config


def add_adapters(model: Any, settings: Settings) -> Any:
    targets = choose_targets(model, settings)
    if not targets.modules and not targets.parameters:
        excluded = f", less --exclude-modules {','.join(settings.exclude_modules)}," * bool(settings.exclude_modules)
        raise ValueError(
            f"--target-modules {','.join(settings.target_modules)}{excluded} targets nothing in this model"
        )
    model = peft.get_peft_model(model, as_config(model, lora_config(settings), targets, Extras(settings.skip_lora)))
    if not (trained := count_trained(model)):
        raise ValueError("nothing is left to train: --skip-lora freezes every adapter that --target-modules selects")
    say("adapters", f"rank {settings.rank}, {trained:,} trainable parameters")
    if not settings.trains_weights:  # Otherwise the adapters are merged into the model that is saved.
        say_servers(model)
    return model


def count_trained(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
