"""Axolotl finds this by its entry point. It acts on a config that has `kt_moe: true`, or options under `kt_moe:`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from kt_kernel.launch._enable import enable


class KtMoeArgs(BaseModel):
    kt_moe: bool | dict[str, Any] | None = None


class KtMoePlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.KtMoeArgs"

    def get_training_args(self, cfg: Any) -> dict[str, bool]:
        """Axolotl has no `use_cpu`, and without it transformers refuses BF16 on a machine that has no GPU."""
        return {"use_cpu": True} if cfg.kt_moe and cfg.device == "cpu" else {}

    def pre_model_load(self, cfg: Any) -> None:
        if cfg.kt_moe:
            enable(**({} if cfg.kt_moe is True else cfg.kt_moe))
