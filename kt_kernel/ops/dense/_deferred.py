"""A tensor whose values are computed when something first reads them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from kt_kernel.base._private import tensor_without_data


class Values:
    """What a deferred tensor shares with its aliases."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute = compute
        self.cached: Tensor | None = None

    def get(self) -> Tensor:
        if self.cached is None:
            self.cached = self.compute()
        return self.cached


class Deferred(Tensor):
    """Our kernels know what it stands for, and need no values. To anything else it is an ordinary CPU tensor."""

    contents: Values

    @staticmethod
    def __new__(cls: type, shape: tuple[int, ...], dtype: torch.dtype, contents: Values) -> Any:
        self = tensor_without_data(cls, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))
        self.contents = contents
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def plain(value: Any) -> Any:
            return value.contents.get() if isinstance(value, Deferred) else value

        return op(*map_aggregate(args, plain), **map_aggregate(kwargs or {}, plain))

    # These reach for a tensor's memory without an op.

    def _plain(self) -> Tensor:
        return self.contents.get().detach().requires_grad_(self.requires_grad)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self._plain().tolist()

    def data_ptr(self) -> int:
        return self._plain().data_ptr()

    def untyped_storage(self) -> Any:
        return self._plain().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain().__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._plain().__deepcopy__(memo)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._plain())
