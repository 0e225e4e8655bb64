"""The base of the module classes that run on our kernels.

Every family has classes of its own, and other libraries find them by `isinstance` or by name. So each of ours is a
mixin, and a converted module's class derives from both it and the stock class, whose name it keeps.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from kt_kernel.ops.dense._threads import Threads


class KernelModule(nn.Module):
    """Its `forward` looks at every call, and passes on to the stock class's whatever the kernels do not cover."""

    part: ClassVar[str]  # as `kt-moe inspect` shows it
    mixin: ClassVar[type["KernelModule"]]
    stock_class: ClassVar[type[nn.Module]]
    kernel_threads: Threads

    def __init__(self, *args: object, **kwargs: object) -> None:
        """`type(module)(...)` builds a stock module, as it does for a model that is not ours."""
        self.__class__ = self.stock_class  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        raise NotImplementedError

    @classmethod
    def adopt(cls, module: nn.Module, threads: Threads) -> None:
        """Only the class changes, so hooks and all other references to `module` stay good."""
        vars(module)["kernel_threads"] = threads
        module.__class__ = _class_of(cls, type(module))  # type: ignore[arg-type]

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
    """Converts each module of `model` that one of `mixins` recognises, children first.

    Modules on a device are left alone, and so are those to which another library has given a `forward` or a class.
    One without tensors is where its parent is.
    """
    on_host = set(filter(is_on_host, model.modules()))
    on_host.update(
        [child for module in on_host for child in module.children() if next(_tensors_of(child), None) is None]
    )
    for module in reversed(list(model.modules())):
        is_free = not (isinstance(module, KernelModule) or "forward" in vars(module) or is_parametrized(module))
        if is_free and module in on_host and (mixin := next((one for one in mixins if one.recognises(module)), None)):
            mixin.adopt(module, threads)


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def is_on_host(module: nn.Module) -> bool:
    return any(one.is_cpu or one.is_meta for one in _tensors_of(module))


def product_dtype(*tensors: Tensor) -> torch.dtype | None:
    """That in which PyTorch would multiply these on the CPU. None if they are elsewhere, or if it would refuse."""
    dtypes = {tensor.dtype if tensor.is_cpu else None for tensor in tensors}
    if torch.is_autocast_enabled("cpu") and dtypes <= {torch.bfloat16, torch.float32}:
        return torch.get_autocast_dtype("cpu")
    return dtypes.pop() if len(dtypes) == 1 else None
