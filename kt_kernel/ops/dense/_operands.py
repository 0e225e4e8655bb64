"""What the dense ops share."""

from typing import Any

import torch
from torch import Tensor

from kt_kernel.ops._tensors import share


def share_rows(*tensors: Tensor | None) -> list[Any]:
    """The kernels take any strides but the last."""
    return [share(t if t is None or t.stride(-1) == 1 else t.contiguous()) for t in tensors]


def product_dtype(*tensors: Tensor) -> torch.dtype | None:
    """That in which PyTorch would multiply these on the CPU. None if they are elsewhere, or if it would refuse."""
    dtypes = {tensor.dtype if tensor.is_cpu else None for tensor in tensors}
    if torch.is_autocast_enabled("cpu") and dtypes <= {torch.bfloat16, torch.float32}:
        return torch.get_autocast_dtype("cpu")
    return dtypes.pop() if len(dtypes) == 1 else None
