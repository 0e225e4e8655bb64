"""`fp8`, as DeepSeek and Qwen have it: E4M3 codes, and a scale for each block in `_scale_inv`."""

from collections.abc import Mapping, Sequence
from typing import Any

from kt_kernel.checkpoint.schemes._mxfp4 import MXFP4
from kt_kernel.checkpoint.schemes._scaled import WHOLE, Encoding, ScaledScheme


class Fp8(ScaledScheme):
    def __init__(self, config: Mapping[str, Any]) -> None:
        rows, columns = config.get("weight_block_size") or (128, 128)
        self.blocks = Encoding("fp8", rows, columns)

    def encodings(self, module: str) -> Sequence[Encoding]:
        """The config has no word for a scale for each row or tensor, nor for DeepSeek-V4's FP4 experts."""
        return self.blocks, Encoding("fp8"), Encoding("fp8", WHOLE), MXFP4
