"""The tensor that PyTorch sees in place of a linear layer's quantised weight: the true shape and values, over codes."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from kt_kernel import _core
from kt_kernel.base._private import CONVERSION, tensor_without_data
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._packed import LAYOUT_WITHOUT_GAPS
from kt_kernel.ops._tensors import as_core_float, share
from kt_kernel.ops.dense._operands import share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of
from kt_kernel.weights._read_only import ReadOnly

aten = torch.ops.aten


@functools.cache
def core_format(coding: str) -> _core.Format:
    return FORMATS[coding].for_core()


class CodedWeight(ReadOnly):
    """It stays on the CPU, and frozen. Only `copy_` writes it: rounding to codes would lose most of a small change."""

    refusal = "a quantised weight: load the model without dense_weights, or use kt-moe merge"

    codes: Tensor
    coding: str  # a key of `FORMATS`
    threads: Threads

    @staticmethod
    def __new__(cls: type, codes: Tensor, coding: str, threads: Threads, shape: Any, dtype: torch.dtype) -> Any:
        self = tensor_without_data(cls, torch.empty(shape, dtype=dtype, device="meta"), codes.device)
        self.codes, self.coding, self.threads = codes, coding, threads
        return self

    @classmethod
    def of(cls, weight: Tensor, coding: str, threads: Threads) -> "CodedWeight":
        codes = torch.zeros(_core.coded_bytes(core_format(coding), *weight.shape), dtype=torch.uint8, device="cpu")
        return cls(codes, coding, threads, weight.shape, weight.dtype)._encode(weight)

    def _like(self, codes: Tensor, dtype: torch.dtype) -> "CodedWeight":
        return CodedWeight(codes, self.coding, self.threads, self.shape, dtype)

    def _for_core(self) -> tuple[Any, Any, Any]:
        return runtime_of(self.threads.key), share(self.codes), (core_format(self.coding), *self.shape)

    def _encode(self, values: Tensor) -> "CodedWeight":
        if isinstance(values, CodedWeight) and (values.coding, values.shape) == (self.coding, self.shape):
            self.codes.copy_(values.codes)
        else:
            plain = values.unpack() if isinstance(values, ReadOnly) else values.detach()
            _core.encode_weights(*self._for_core(), share_rows(as_core_float("a weight", plain.cpu()))[0])
        return self

    def unpack(self) -> Tensor:
        values = torch.empty(self.shape, dtype=torch.bfloat16, device="cpu")
        _core.decode_weights(*self._for_core(), share(values))
        return values.to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, kind, self = kwargs or {}, op.overloadpacket, args[0]
        if isinstance(self, CodedWeight):
            dtype, stays = kwargs.get("dtype") or self.dtype, kwargs.get("device") in (None, self.device)
            if kind in (aten.detach, aten.alias):
                return self._like(self.codes, dtype)
            if kind is aten.clone or (op is CONVERSION and dtype.is_floating_point and stays):
                return self._like(self.codes.clone(), dtype)
            if kind is aten.copy_:
                return self._encode(args[1].expand(self.shape) if args[1].shape != self.shape else args[1])
        return super().__torch_dispatch__(op, types, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:
            raise ValueError("a quantised weight cannot be trained: load the model without dense_weights")
        if name == "data":
            if not isinstance(value, CodedWeight):
                raise RuntimeError(f"cannot replace or move {self.refusal}")
            vars(self).update(codes=value.codes, coding=value.coding)
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> "CodedWeight":
        self.requires_grad = requires_grad
        return self

    # Libraries ask for a parameter's address to tell it from others, and for that of a `state_dict` entry to save it.

    @functools.cached_property
    def _saved(self) -> Tensor:
        return self.unpack()

    def data_ptr(self) -> int:
        return (self.codes if isinstance(self, nn.Parameter) else self._saved).data_ptr()

    def untyped_storage(self) -> Any:
        return (self.codes if isinstance(self, nn.Parameter) else self._saved).untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A model's parameter stays coded. A `state_dict` entry becomes a plain tensor, which any program can load."""
        if not isinstance(self, nn.Parameter):
            return self.unpack().__reduce_ex__(protocol)
        fields = self.codes, self.coding, self.threads, self.shape, self.dtype
        return _unpickle, (_core.PACKED_LAYOUT_VERSION, *fields)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self._like(copy.deepcopy(self.codes, memo), self.dtype)
        return nn.Parameter(twin, requires_grad=False) if isinstance(self, nn.Parameter) else twin

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"CodedWeight({list(self.shape)}, {FORMATS[self.coding]}, dtype={self.dtype})"


def _unpickle(version: int, codes: Tensor, *fields: Any) -> nn.Parameter:
    if version not in (LAYOUT_WITHOUT_GAPS, _core.PACKED_LAYOUT_VERSION):
        raise ValueError(f"these weights were pickled in layout {version}, not {_core.PACKED_LAYOUT_VERSION}")
    return nn.Parameter(CodedWeight(codes.clone(), *fields), requires_grad=False)
