"""Replays a decoder layer's step of generation, without the Python of its modules.

That Python takes as long as the kernels do. A replay makes the same calls with the same arguments, so it has the same
bits. It is used only while the layer, its config and the kinds of its inputs are as they were when it was recorded.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from kt_kernel import _core
from kt_kernel.models._recording import Recording, autocast_dtype
from kt_kernel.models.dense._forwards import Function
from kt_kernel.models.dense._hooks import hook_tables
from kt_kernel.ops._decoding import is_decoding, one_op

_KEY = "_kt_moe_replay"
_MOST_REPLAYS = 6  # An evaluation goes back and forth between batch sizes, with the adapter and without it.
# Another library's code may rest on things that no snapshot shows.
_KNOWN_PACKAGES = frozenset({"kt_kernel", "transformers", "kernels", "peft", "torch"})
# One call with `output_router_logits`, as TRL makes by default, leaves this module's hooks on a model for good. They
# only collect outputs, so a replay can call them as ops.
_COLLECTING_MODULE = "transformers.utils.output_capturing"
_forward_of = attrgetter("forward")
_recorder = threading.Lock()  # A recording swaps the layer's hooks, so a second one would put back the wrong ones.


class _Snapshot:
    """Of all that a layer's Python reads, besides its inputs. Tensors may change in place: a replay reads them."""

    def __init__(self, layer: Any) -> None:
        modules = list(layer.modules())
        owners = {id(one): one for module in modules for one in (module, *_configs_of(module))}.values()
        self.hook_tables: list[dict[int, Any]] = hook_tables(*modules[1:])
        self._tables = [vars(sys.modules[layer.stock_class.__module__]), *map(vars, owners), *self.hook_tables]
        attributes = (item for owner in owners for item in vars(owner).items())
        self._tables += [one for name, one in attributes if isinstance(one, dict | list) and "_hooks" not in name]
        self._contents = _core.contents_of(self._tables)
        self._classes = list({one for module in modules for one in type(module).__mro__ if "forward" in vars(one)})
        self._forwards = list(map(_forward_of, self._classes))
        self._parameters = [one for one in layer.parameters() if type(one) is nn.Parameter]
        self.addresses = list(map(Tensor.data_ptr, self._parameters))  # these change with `data` and the dtype
        self._owner = vars(layer)
        is_free = all(_home(hook) == _COLLECTING_MODULE for table in self.hook_tables for hook in table.values())
        is_free &= not any("forward" in vars(module) for module in modules[1:])
        self.is_replayable = is_free and _KNOWN_PACKAGES.issuperset(chain.from_iterable(map(_packages, self._forwards)))

    def holds(self, layer: nn.Module) -> bool:
        return (
            self._owner is vars(layer)
            and _core.still_hold(self._tables, self._contents)
            and list(map(_forward_of, self._classes)) == self._forwards
            and list(map(Tensor.data_ptr, self._parameters)) == self.addresses
        )


def _configs_of(module: nn.Module) -> list[PreTrainedConfig]:
    return [value for value in vars(module).values() if isinstance(value, PreTrainedConfig)]


def _home(function: object) -> str:
    """The name of the module in which it was written. A wrapper's `__module__` is a copy."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _packages(function: object) -> Iterator[str]:
    """Where a function and those that it wraps were written."""
    while function is not None:
        yield _home(function).partition(".")[0]
        function = getattr(function, "__wrapped__", None)


@contextmanager
def _hooks_as_ops(tables: list[dict[int, Any]]) -> Iterator[None]:
    hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
    for table, key, hook in hooks:
        table[key] = one_op(hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            table[key] = hook


class _Replay:
    """For one snapshot and one kind of inputs. It records two steps, and replays from then on if they agree."""

    def __init__(self, layer: nn.Module, kind: object) -> None:
        self.kind, self.snapshot = kind, _Snapshot(layer)
        self.function: Function | None = None
        self.is_recording = self.snapshot.is_replayable
        self._first: Recording | None = None

    def record(self, forward: Function, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Any]) -> object:
        recording = Recording(inputs, list(filter(_grows, inputs)))

        def given(value: object) -> object:
            return recording.watched(value) if isinstance(value, Cache) else value

        with _hooks_as_ops(self.snapshot.hook_tables), recording.running():
            result = forward(*map(given, args), **{name: given(value) for name, value in kwargs.items()})
        recording.finish(result)
        if recording.is_whole and self._first is not None and recording.repeats(self._first):
            self.function = recording.function()
        self._first = recording if recording.is_whole and self._first is None else None
        self.is_recording = self._first is not None
        return result


class _Holder:
    """It stays the same object, so the layer's snapshot does not see a new replay as a change."""

    replays: tuple[_Replay, ...] = ()  # the newest first

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the layer starts afresh."""
        return _Holder, ()


def _grows(value: object) -> bool:
    """Whether it is a mask, whose last size is the number of keys."""
    return isinstance(value, Tensor) and value.dim() == 4


def _inputs_and_kind(x: Tensor, arguments: dict[Any, object]) -> tuple[list[object], list[object] | None]:
    """The tensors and the cache, and all else that Python could learn from the arguments. None without a cache."""
    inputs: list[object] = [x]
    kind: list[object] = [x.shape, autocast_dtype()]
    has_cache = False
    for name, value in arguments.items():
        if value is None or isinstance(value, int | float | str):
            kind.append((name, type(value), value))
        elif isinstance(value, Cache) or _grows(value):
            has_cache |= isinstance(value, Cache)
            inputs.append(value)
            kind.append((name, type(value)))
        elif set(map(type, tensors := value if type(value) is tuple else (value,))) == {Tensor}:
            inputs += tensors
            kind += [(name, type(value), one.shape, one.stride(), one.dtype, one.is_cpu) for one in tensors]
        else:
            return inputs, None
    return inputs, kind if has_cache else None


def run_layer(layer: nn.Module, forward: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """`forward(*args, **kwargs)`, where `forward` is the layer's stock method."""
    if not (args and is_decoding(x := args[0]) and x.dim() == 3 and x.shape[1] == 1):
        if torch.is_grad_enabled() and _KEY in vars(layer):
            vars(layer)[_KEY].replays = ()  # They would keep parameters alive that training has replaced.
        return forward(*args, **kwargs)
    inputs, kind = _inputs_and_kind(x, dict(enumerate(args[1:])) | kwargs)
    if kind is None:
        return forward(*args, **kwargs)
    holder = vars(layer).get(_KEY) or vars(layer).setdefault(_KEY, _Holder())
    replay = next((one for one in holder.replays if one.kind == kind and one.snapshot.holds(layer)), None)
    if replay is None:
        result = forward(*args, **kwargs)  # The modules make their memos in it, so the snapshot comes after.
        replay = _Replay(layer, kind)
        # Those with other parameters would keep them alive.
        kept = [one for one in holder.replays if one.snapshot.addresses == replay.snapshot.addresses]
        holder.replays = replay, *kept[: _MOST_REPLAYS - 1]
        return result
    if replay.function is not None:
        return replay.function(*inputs)
    if not (replay.is_recording and _recorder.acquire(blocking=False)):
        return forward(*args, **kwargs)
    try:
        return replay.record(forward, args, kwargs, inputs)
    finally:
        _recorder.release()
