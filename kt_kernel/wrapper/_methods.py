"""kt-kernel's method names. One picks the weight format and whether to skip, never the instruction set."""

from dataclasses import replace
from numbers import Integral

from kt_kernel.ops._formats import FORMATS, WeightFormat

_SKIP_SUFFIX = "_SkipLoRA"
_DEFAULT_GROUP_SIZE = 128
_FORMATS = {
    "AMXBF16_SFT": FORMATS["bf16"],
    "AMXFP8_SFT": FORMATS["fp8"],
    "INT8_SFT": FORMATS["int8"],
    "AMXINT8_SFT": FORMATS["int8"],
    "AMXINT4_SFT": WeightFormat("int4"),
    "AMXINT4_1_SFT": WeightFormat("int4", zero_points=True),
    "AMXINT4_KGroup_SFT": WeightFormat("int4", group_columns=_DEFAULT_GROUP_SIZE),
    "AMXINT4_1KGroup_SFT": WeightFormat("int4", group_columns=_DEFAULT_GROUP_SIZE, zero_points=True),
}


def parse_method(name: str, group_size: int | None, zero_point: bool | None) -> tuple[WeightFormat, bool]:
    """The format, and whether backward skips the adapters."""
    if not isinstance(name, str) or (weight_format := _FORMATS.get(name.removesuffix(_SKIP_SUFFIX))) is None:
        raise ValueError(f"unknown method {name!r}; choose from {', '.join(_FORMATS)}, with or without {_SKIP_SUFFIX}")
    if group_size:
        if "KGroup" not in name:
            raise ValueError(f"group_size applies to the KGroup methods, not to {name}")
        if not isinstance(group_size, Integral):
            raise TypeError(f"group_size must be an integer, not {group_size!r}")
        try:
            weight_format = replace(weight_format, group_columns=int(group_size))
        except (ValueError, TypeError):
            raise ValueError(f"group_size must be a positive multiple of 8, up to 131072, not {group_size}") from None
    if zero_point is not None and bool(zero_point) != weight_format.zero_points:
        raise ValueError(f"zero_point={zero_point} contradicts {name}: only the methods with _1 have zero points")
    return weight_format, name.endswith(_SKIP_SUFFIX)
