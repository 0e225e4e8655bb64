"""Writes down the ops of one step of generation through a decoder layer, as a function that makes only those calls.

The Python around the ops is left out, so a recording is refused if that Python could have learnt anything that changes
from step to step: a tensor's values, the length of the keys, or the state of the cache.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kt_kernel.models._positions import setting
from kt_kernel.ops._decoding import recorder

# The ops whose results depend on nothing but their arguments, and whose shapes do not depend on values.
_REPEATABLE = re.compile(
    "view|reshape|unflatten|flatten|transpose|permute|squeeze|unsqueeze|expand|expand_as|contiguous|chunk|split|cat|"
    "stack|getitem|T|to|type|type_as|float|bool|clone|zeros|zeros_like|ones_like|add|sub|rsub|mul|div|truediv|rdiv|neg|"
    "pow|invert|sqrt|rsqrt|exp|tanh|sigmoid|silu|gelu|relu|square|softplus|softmax|clamp|sum|mean|max|norm|topk|gather|"
    "scatter|masked_fill|linear|layer_norm|dropout|view_as_complex|view_as_real"
)
# What Python may ask of a tensor. The answers follow from the inputs' shapes and the layer's parameters.
_QUESTIONS = re.compile("shape|size|len|ndim|dim|numel|stride|is_contiguous|dtype|device|is_cpu|requires_grad|data_ptr")
# Constants that may be made anew at each step. The last is the getter of an attribute such as `T`.
_VALUES = int, float, str, slice, torch.Size, torch.device, MethodWrapperType


class Recording(TorchFunctionMode):
    """`inputs` are the layer's tensors and its cache. Those that are `growing` have one place for each key."""

    def __init__(self, inputs: Sequence[object], growing: Sequence[Tensor]) -> None:
        super().__init__()
        self._names = {id(value): f"v{number}" for number, value in enumerate(inputs)}
        self._alive = list(inputs)  # so that no other object gets the id of one that has a name
        self._growing = set(map(id, growing))
        self._lines = [f"def replay({', '.join(self._names.values())}):"]
        self._constants: list[object] = []
        self._autocast = autocast_dtype()
        self.is_whole = len(self._names) == len(inputs)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self, setting(recorder, self):
            yield

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = func(*args, **(kwargs := kwargs or {}))
        if recorder.get() is None:  # inside a call that is recorded as a whole
            return result
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        tensors = _tensors_in((args, kwargs))
        if not self._growing.isdisjoint(map(id, tensors)) or (name == "getitem" and len(tensors) > 1):
            self.is_whole = False
        elif _REPEATABLE.fullmatch(name) or str(func).startswith("kt_moe."):
            self._write(func, args, kwargs, result)
        elif not _QUESTIONS.fullmatch(name):
            self.is_whole = False
        return result

    def call(self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Runs a function that a replay will run too, whatever it does."""
        with setting(recorder, None):
            result = function(*args, **kwargs)
        self._write(function, args, kwargs, result)
        return result

    def watched(self, cache: Any) -> Any:
        """The same cache, of which the layer may only call `update`."""

        def look_up(name: str) -> object:
            self.is_whole &= name in ("update", "__class__")
            return update if name == "update" else getattr(cache, name)

        def update(*args: object, **kwargs: object) -> object:
            result = self.call(type(cache).update, (cache, *args), kwargs)
            self._growing.update(map(id, _tensors_in(result)))
            return result

        def assign(name: str, value: object) -> None:
            self.is_whole = False
            setattr(cache, name, value)

        self.is_whole &= "update" not in vars(cache)
        stand_in: Any = object.__new__(_watching_class(cache.__class__))
        object.__setattr__(stand_in, "look_up", look_up)
        object.__setattr__(stand_in, "assign", assign)
        return stand_in

    def finish(self, result: object) -> None:
        self._lines.append(f"return {self._expression(result)}")
        self._names, self._alive = {}, []

    def repeats(self, other: "Recording") -> bool:
        """A tensor that came about unseen counts as a constant, and this is where it shows that it is none."""
        return self._lines == other._lines and all(map(_is_same, self._constants, other._constants))

    def function(self) -> Callable[..., object]:
        """It takes the inputs of a later step. Its text holds nothing but names that we made up."""
        names: dict[str, Any] = {f"c{number}": value for number, value in enumerate(self._constants)}
        exec(compile("\n    ".join(self._lines), "<a replayed step of generation>", "exec"), names)
        return names.pop("replay")

    def _write(self, function: object, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> None:
        parts = result if isinstance(result, tuple | list) else [result]
        self.is_whole &= autocast_dtype() == self._autocast
        self.is_whole &= all(one is None or isinstance(one, Tensor) for one in parts)
        arguments = [*map(self._expression, args), *([f"**{self._expression(kwargs)}"] if kwargs else [])]
        call = f"{self._expression(function)}({', '.join(arguments)})"
        targets = ", ".join(map(self._new_name, parts)) + ("," if parts is result else "")
        self._lines.append(f"{targets} = {call}")

    def _new_name(self, value: object) -> str:
        if value is None:
            return "_"
        self._names[id(value)] = name = f"v{len(self._alive)}"
        self._alive.append(value)
        return name

    def _expression(self, value: Any) -> str:
        if id(value) in self._names:
            return self._names[id(value)]
        if type(value) is dict:
            items = "".join(f"{self._expression(key)}: {self._expression(one)}, " for key, one in value.items())
            return f"{{{items}}}"
        if type(value) in (tuple, list):
            items = "".join(f"{self._expression(one)}, " for one in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, dict | tuple | list):
        return [tensor for one in (value.values() if isinstance(value, dict) else value) for tensor in _tensors_in(one)]
    return [value] if isinstance(value, Tensor) else []


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _VALUES) and one == other)


@functools.cache
def _watching_class(stock: type) -> type:
    """A subclass, so that `isinstance` and the special methods work."""
    own = object.__getattribute__
    methods = {
        "__getattribute__": lambda self, name: own(self, "look_up")(name),
        "__setattr__": lambda self, name, value: own(self, "assign")(name, value),
    }
    return type(stock.__name__, (stock,), methods)
