"""The base of the module classes that run on our kernels.

Every family has classes of its own, and other libraries find them by `isinstance` or by name. So each of ours is a
mixin, and a converted module's class derives from both it and the stock class, whose name it keeps.
"""

import functools
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from kt_kernel.ops.dense._threads import Threads


class KernelModule(nn.Module):
    """Its `forward` looks at every call, and passes on to the stock class's whatever the kernels do not cover."""

    part: ClassVar[str]  # as `kt-moe inspect` shows it
    mixin: ClassVar[type["KernelModule"]]
    stock_class: ClassVar[type[nn.Module]]
    kernel_threads: Threads

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        raise NotImplementedError

    @classmethod
    def of(cls, module: nn.Module, threads: Threads) -> "KernelModule":
        """The two share all attributes, so hooks, tied weights and references to `module` stay good."""
        converted = _empty(cls, type(module))
        converted.__dict__ = vars(module)
        converted.kernel_threads = threads
        return converted

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _empty, (self.mixin, self.stock_class), self.__getstate__()


@functools.cache
def _class_of(mixin: type[KernelModule], stock: type[nn.Module]) -> type[KernelModule]:
    return type(stock.__name__, (mixin, stock), {"mixin": mixin, "stock_class": stock, "__module__": mixin.__module__})


def _empty(mixin: type, stock: type) -> KernelModule:
    return object.__new__(_class_of(mixin, stock))


def stock_class(module: nn.Module) -> type[nn.Module]:
    return module.stock_class if isinstance(module, KernelModule) else type(module)


def convert(model: nn.Module, mixins: Sequence[type[KernelModule]], threads: Threads) -> None:
    """Replaces each module inside `model` that one of `mixins` recognises, children first.

    Modules on a device are left alone, and so are those to which another library has given a `forward`.
    """
    converted: dict[nn.Module, nn.Module] = {}
    for name, module in reversed(list(model.named_modules(remove_duplicate=False))[1:]):
        is_free = not (module in converted or isinstance(module, KernelModule) or "forward" in vars(module))
        if is_free and is_on_host(module) and (mixin := next((one for one in mixins if one.recognises(module)), None)):
            converted[module] = mixin.of(module, threads)
        if module in converted:
            model.set_submodule(name, converted[module])


def is_on_host(module: nn.Module) -> bool:
    return any(one.is_cpu or one.is_meta for tensors in (module.parameters(), module.buffers()) for one in tensors)


def product_dtype(*tensors: Tensor) -> torch.dtype | None:
    """That in which PyTorch would multiply these on the CPU. None if they are elsewhere, or if it would refuse."""
    dtypes = {tensor.dtype if tensor.is_cpu else None for tensor in tensors}
    if torch.is_autocast_enabled("cpu") and dtypes <= {torch.bfloat16, torch.float32}:
        return torch.get_autocast_dtype("cpu")
    return dtypes.pop() if len(dtypes) == 1 else None
