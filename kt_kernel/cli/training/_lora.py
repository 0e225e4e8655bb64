"""The adapters of a run."""

from typing import Any

from peft import LoraConfig

import kt_kernel
from kt_kernel.cli._report import say
from kt_kernel.cli._settings import Settings
from kt_kernel.hf._experts import offloaded_modules


def add_adapters(model: Any, settings: Settings) -> Any:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        target_modules="all-linear" if settings.target_modules == ["all-linear"] else settings.target_modules,
        exclude_modules=[*settings.exclude_modules, *(offloaded_modules(model) if settings.trains_weights else ())]
        or None,
    )
    model = kt_kernel.get_peft_model(model, config, skip_lora=settings.skip_lora)
    if not (trained := count_trained(model)):
        raise ValueError("nothing is left to train: --skip-lora freezes every adapter that --target-modules selects")
    say("adapters", f"rank {settings.rank}, {trained:,} trainable parameters")
    return model


def count_trained(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
