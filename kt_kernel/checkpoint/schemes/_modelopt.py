"""`modelopt`, NVIDIA's: one `quant_algo` for the model, or one for each of its `quantized_layers`."""

from collections.abc import Mapping, Sequence
from typing import Any

from kt_kernel.checkpoint._quantised import UnknownSchemeError
from kt_kernel.checkpoint.schemes._scaled import WHOLE, Encoding, ScaledScheme

CONFIG_FILE = "hf_quant_config.json"  # older releases declare themselves only there


def _encoding(settings: Mapping[str, Any]) -> Encoding:
    algorithm = settings["quant_algo"]
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        weights = (settings.get("config_groups") or {}).get("group_0", {}).get("weights") or settings
        return Encoding("nvfp4", columns=weights.get("group_size") or 16, second_scale="_scale_2")
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Encoding("fp8", WHOLE if algorithm == "FP8" else 1)
    raise UnknownSchemeError(f"ModelOpt's {algorithm}")


class ModelOpt(ScaledScheme):
    def __init__(self, config: Mapping[str, Any]) -> None:
        config = config.get("quantization", config)
        layers = config["quantized_layers"] if config["quant_algo"] == "MIXED_PRECISION" else {"": config}
        self.by_module = {module: _encoding(settings) for module, settings in layers.items()}

    def encodings(self, module: str) -> Sequence[Encoding]:
        """An entry also covers the modules inside its own, as a layer's experts are."""
        while module and module not in self.by_module:
            module = module.rpartition(".")[0]
        return [self.by_module[module]] if module in self.by_module else []
