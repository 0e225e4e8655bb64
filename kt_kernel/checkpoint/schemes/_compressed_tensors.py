"""`compressed-tensors`: groups of settings, each for the modules that its `targets` name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kt_kernel.checkpoint._quantised import UnknownSchemeError
from kt_kernel.checkpoint.schemes._scaled import WHOLE, Encoding, ScaledScheme

_CODES = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4", ("float", 4): "mxfp4"}
_FORMATS = (
    "pack-quantized", "naive-quantized", "int-quantized", "float-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
    "nvfp4-pack-quantized", "mixed-precision", "dense",
)  # fmt: skip


def _encoding(weights: Mapping[str, Any]) -> Encoding:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    code, zero_points = _CODES.get((kind, bits)), not weights.get("symmetric", True)
    if code is None or (zero_points and code != "int4"):
        raise UnknownSchemeError(f"{'asymmetric ' * zero_points}{bits}-bit {kind} weights")
    size: Any = weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    if (code, strategy) == ("mxfp4", "tensor_group"):
        return Encoding("nvfp4", columns=size, second_scale="_global_scale")
    groups = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, size)}
    group = weights.get("block_structure") if strategy == "block" else groups.get(strategy)
    if group is None:
        raise UnknownSchemeError(f"the strategy {strategy!r}")
    rows, columns = group
    reordered = strategy == "group" and weights.get("actorder") in (True, "group", "dynamic")
    return Encoding(code, rows, columns, zero_points, reordered=reordered)


class CompressedTensors(ScaledScheme):
    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("transform_config"):
            raise UnknownSchemeError("rotated weights (transform_config)")
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnknownSchemeError("sparse storage (sparsity_config)")
        groups = list(config["config_groups"].values())
        for part in (config, *groups):
            if (part.get("format") or "dense") not in _FORMATS:
                raise UnknownSchemeError(f"the format {part['format']!r}")
        self.all: list[Encoding] = []
        self.by_name: dict[str, Encoding] = {}  # of a module or a class
        self.by_pattern: list[tuple[re.Pattern[str], Encoding]] = []
        for group in groups:
            if group.get("weights"):
                self.all.append(encoding := _encoding(group["weights"]))
                for target in group.get("targets") or ():
                    if target.startswith("re:"):
                        self.by_pattern.append((re.compile(target[3:]), encoding))
                    else:
                        self.by_name[target] = encoding

    def encodings(self, module: str) -> Sequence[Encoding]:
        """A name goes before a pattern, and that before a class. Files do not show classes, so those stay open."""
        if module in self.by_name:
            return [self.by_name[module]]
        return [encoding for pattern, encoding in self.by_pattern if pattern.match(module)] or self.all
