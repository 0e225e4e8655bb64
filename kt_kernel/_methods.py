"""kt-kernel's method names. One picks the weight format and whether to skip, never the instruction set."""

from dataclasses import dataclass

_SKIP_SUFFIX = "_SkipLoRA"
_NAMES = ("AMXBF16_SFT",)


@dataclass(frozen=True)
class Method:
    skips_lora: bool


def parse_method(name: str, group_size: int | None, zero_point: bool | None) -> Method:
    if not isinstance(name, str) or name.removesuffix(_SKIP_SUFFIX) not in _NAMES:
        raise ValueError(f"unknown method {name!r}; choose from {', '.join(_NAMES)}, with or without {_SKIP_SUFFIX}")
    if group_size or zero_point:
        raise ValueError(f"group_size and zero_point do not apply to method {name}")
    return Method(name.endswith(_SKIP_SUFFIX))
