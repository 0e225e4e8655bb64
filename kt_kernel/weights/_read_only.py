"""Tensors that have true values, in a form that PyTorch cannot write."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.fx.node import map_aggregate

from kt_kernel.base._private import tensor_without_data


class ReadOnly(Tensor):
    """Any op gets the plain values. A view of them is read-only too, since a write to it would be lost."""

    refusal = "packed experts: only copy_, add_ and sub_ of a whole stack can"

    def unpack(self) -> Tensor:
        raise NotImplementedError

    def numpy(self, *, force: bool = False) -> np.ndarray:
        values = self.unpack().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.unpack().tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def unpack(value: Any) -> Any:
            return value.unpack() if isinstance(value, ReadOnly) else value

        def refuse(value: Any) -> None:
            if isinstance(value, ReadOnly):
                raise RuntimeError(f"{op} cannot write {value.refusal}")

        kwargs = kwargs or {}
        if op.overloadpacket.__name__.endswith("_"):
            map_aggregate(args[0], refuse)
        map_aggregate(kwargs.get("out"), refuse)
        result = op(*map_aggregate(args, unpack), **map_aggregate(kwargs, unpack))
        if not op.is_view:
            return result
        refusal = args[0].refusal
        return Unpacked(result, refusal) if isinstance(result, Tensor) else [Unpacked(view, refusal) for view in result]


class Unpacked(ReadOnly):
    plain: Tensor

    @staticmethod
    def __new__(cls: type, plain: Tensor, refusal: str = ReadOnly.refusal) -> Any:
        self = tensor_without_data(cls, plain, plain.device)
        self.plain, self.refusal = plain, refusal
        return self

    def unpack(self) -> Tensor:
        return self.plain

    def data_ptr(self) -> int:
        return self.plain.data_ptr()

    def untyped_storage(self) -> Any:
        return self.plain.untyped_storage()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)
