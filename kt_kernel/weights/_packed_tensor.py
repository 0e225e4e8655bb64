"""The tensor that PyTorch sees in place of a stack of experts: the true shape and values, over packed memory."""

import copy
import inspect
import mmap
import operator
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from kt_kernel.base._private import CONVERSION, tensor_without_data
from kt_kernel.ops._memory import in_memory_order
from kt_kernel.weights._read_only import ReadOnly, Unpacked
from kt_kernel.weights._stacks import Stacks

aten = torch.ops.aten

# These read only the shape, the dtype and the device.
_FACTORIES = {
    aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like,
    aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full,
}  # fmt: skip


class PackedStack(ReadOnly):
    """One parameter of `stacks`. `dtype` and `device` say what reading gives: the packed memory is on the host.

    `detach`, `clone` and `to` unpack nothing. `copy_`, `add_` and `sub_` pack the result. A parameter that is asked
    for a gradient becomes an ordinary one. One that is made with `requires_grad` only says so, unknown to autograd,
    until `_unfreezing` asks it.
    """

    stacks: Stacks
    key: str
    is_waiting = False

    @staticmethod
    def __new__(cls: type, stacks: Stacks, key: str, dtype: torch.dtype, device: torch.device) -> Any:
        self = tensor_without_data(cls, torch.empty(stacks.layout.shapes[key], dtype=dtype, device="meta"), device)
        self.stacks, self.key = stacks, key
        return self

    def unpack(self) -> Tensor:
        return self.unpack_to(self.device)

    def unpack_to(self, device: torch.device | str) -> Tensor:
        return self._unpack_into(torch.empty(self.shape, dtype=self.dtype, device=device))

    def _unpack_into(self, target: Tensor) -> Tensor:
        for expert in range(len(self)):
            target[expert] = self._expert(expert)
        return target

    def _expert(self, expert: int) -> Tensor:
        return self.stacks.read(self.key, expert).to(self.dtype)

    def _write(self, op: Any, other: Any, *args: Any, **kwargs: Any) -> "PackedStack":
        if isinstance(other, PackedStack) and other.shape == self.shape:
            operand: Callable[[int], Tensor] = other._expert
        else:
            operand = torch.as_tensor(other).expand(self.shape).__getitem__
        self.stacks.write(self.key, lambda expert: op(self._expert(expert), operand(expert).cpu(), *args, **kwargs))
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, kind, self = kwargs or {}, op.overloadpacket, args[0]
        if isinstance(self, PackedStack):
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            if kind in (aten.detach, aten.alias):
                return PackedStack(self.stacks, self.key, dtype, device)
            if kind is aten.clone or (op is CONVERSION and dtype.is_floating_point):
                return PackedStack(self.stacks.snapshot(), self.key, dtype, device)
            if kind in (aten.copy_, aten.add_, aten.sub_):
                return self._write(kind, *args[1:], **kwargs)
            if kind in _FACTORIES:
                return op(self.shape_only(), *args[1:], **kwargs | {"device": device})
            if op is aten.select.int and args[1] == 0 and -len(self) <= args[2] < len(self):
                return Unpacked(self._expert(args[2] % len(self)).to(device))
        return super().__torch_dispatch__(op, types, args, kwargs)

    def shape_only(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @property
    def requires_grad(self) -> bool:
        return self.is_waiting

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value:
            self._unfreeze()
        else:
            self.is_waiting = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # PyTorch would take the dtype and the device, and leave us on the old weights
            if value.shape != self.shape:
                raise ValueError(f"packed experts have the shape {list(self.shape)}, not {list(value.shape)}")
            if not self._shares_values_with(value):
                self._write(aten.copy_, value.detach())
            value = PackedStack(self.stacks, self.key, value.dtype, value.device)
        super().__setattr__(name, value)

    def _state(self) -> tuple[Any, ...]:
        """Changes whenever the values may have."""
        digest = None
        if trained := self.stacks.trained:  # an optimizer writes these without our knowing
            content = in_memory_order(trained.stacks[self.key]).flatten().view(torch.uint8)
            digest = xxhash.xxh3_128_digest(content.numpy().data)
        return (self.key, digest), self.stacks.packed.handle, self.stacks.merged

    def _shares_values_with(self, other: Tensor) -> bool:
        return other is self or (isinstance(other, PackedStack) and _same(self._state(), other._state()))

    def requires_grad_(self, requires_grad: bool = True) -> "PackedStack":
        caller = inspect.currentframe().f_back.f_code  # type: ignore[union-attr]
        if caller is nn.Parameter.__new__.__code__:  # moving or loading a model hands the old flag on
            self.is_waiting = requires_grad
        else:
            self.requires_grad = requires_grad
        return self

    def require_trainable(self) -> None:
        stacks, key = self.stacks, self.key
        if not isinstance(self, nn.Parameter):
            raise NotImplementedError(f"a copy of the packed experts' {key} cannot require a gradient; the model's can")
        if len(stacks.own) < stacks.layout.num_experts:
            raise ValueError("an expert_parallel rank has only part of a stack: use kt_kernel.train_experts(model)")
        if stacks.trained is None:
            stacks.require_trainable(self.dtype)
        elif stacks.frozen:
            raise ValueError(
                f"only chosen experts of this layer are trained, so the switch is trained_{key}, not {key}"
            )

    def _unfreeze(self) -> None:
        """This very object becomes the ordinary parameter, since its module and an optimizer may hold it."""
        self.require_trainable()
        stacks, key = self.stacks, self.key
        if stacks.trained is None:
            stacks.unfreeze(stacks.own, self.dtype)
        assert stacks.trained is not None
        torch.utils.swap_tensors(self, nn.Parameter(stacks.trained.stacks[key]))
        stacks.trained.stacks[key] = self

    def _spooled(self) -> Tensor:
        """The values in a nameless file, whose pages the system can drop: savers hold every tensor at once."""
        state, values = vars(self).get("spool", (None, None))
        if state is None or not _same(state, self._state()):
            with tempfile.TemporaryFile() as file:
                os.posix_fallocate(file.fileno(), 0, self.nbytes)  # a full disk is then an error, and no SIGBUS
                values = torch.frombuffer(mmap.mmap(file.fileno(), self.nbytes), dtype=self.dtype).view(self.shape)
            vars(self)["spool"] = self._state(), self._unpack_into(values)
        return values

    # Libraries ask for a parameter's address to tell it from others, and for that of a `state_dict` entry to save it.

    def data_ptr(self) -> int:
        return super().data_ptr() if isinstance(self, nn.Parameter) else self._spooled().data_ptr()

    def untyped_storage(self) -> Any:
        return super().untyped_storage() if isinstance(self, nn.Parameter) else self._spooled().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A model's parameter stays packed. A `state_dict` entry becomes a plain tensor, which any program can load."""
        if isinstance(self, nn.Parameter):
            return packed_parameter, (self.stacks, self.key, self.dtype, self.device, self.is_waiting)
        return self._spooled().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = PackedStack(copy.deepcopy(self.stacks, memo), self.key, self.dtype, self.device)
        return nn.Parameter(twin, self.is_waiting) if isinstance(self, nn.Parameter) else twin

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PackedStack({list(self.shape)}, {self.stacks.packed.weight_format}, dtype={self.dtype})"


def _same(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    return one[0] == other[0] and all(map(operator.is_, one[1:], other[1:]))


def packed_parameter(
    stacks: Stacks, key: str, dtype: torch.dtype, device: torch.device, requires_grad: bool = False
) -> nn.Parameter:
    return nn.Parameter(PackedStack(stacks, key, dtype, device), requires_grad)
