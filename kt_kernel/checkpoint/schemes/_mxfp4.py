"""`mxfp4`, as gpt-oss has it: `_blocks` of 32 E2M1 codes, and a power of two for each in `_scales`."""

from collections.abc import Mapping, Sequence
from typing import Any

from kt_kernel.checkpoint.schemes._scaled import Encoding, ScaledScheme

MXFP4 = Encoding("mxfp4", columns=32)


class Mxfp4(ScaledScheme):
    def __init__(self, config: Mapping[str, Any]) -> None:
        """It has no settings."""

    def encodings(self, module: str) -> Sequence[Encoding]:
        return (MXFP4,)
