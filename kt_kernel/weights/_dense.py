"""A dense layer's weight that stays as the checkpoint has it, for as long as nothing trains it or writes to it.

Reading it decodes a copy, which lasts as long as something refers to it. A write keeps that copy for good, in place of
the codes, and the parameter then becomes an ordinary one.
"""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol, SupportsIndex

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from kt_kernel.base._private import tensor_without_data
from kt_kernel.ops._memory import require_memory
from kt_kernel.ops._plain import PlainLinear
from kt_kernel.ops._store import PackedLinear
from kt_kernel.weights._tensor import READ_NO_VALUES, FrozenWeight, Op, Source, aten, new_like

_HOW_TO_FREEZE = "freeze it with requires_grad_(False), or call the model under torch.no_grad()"


class Rows(Protocol):
    """The rows of an embedding, in BF16."""

    def look_up(self, ids: Tensor) -> Tensor: ...

    def read(self) -> Tensor: ...


class DenseSource(Source):
    """A linear layer multiplies by `packed`, and an embedding looks up `rows`. A tied weight has both.

    Once the weight has been written, it has neither, and `plain` holds it. `in_layer` says that it belongs to one of
    the model's numbered layers, as the head does not.
    """

    shape: tuple[int, ...]
    can_train = True
    in_layer = False
    plain: Tensor | None = None
    _decoded: "weakref.ref[Tensor] | None" = None

    def __init__(
        self, shape: tuple[int, ...], packed: PackedLinear | PlainLinear | None, rows: Rows | None, in_layer: bool
    ) -> None:
        self.shape, self.packed, self.rows, self.in_layer = shape, packed, rows, in_layer

    def __getstate__(self) -> dict[str, object]:
        """Another process has no part in this one's cache."""
        values = {"plain": self.values(), "packed": None} if isinstance(self.packed, PlainLinear) else {}
        return vars(self) | {"_decoded": None} | values

    def values(self) -> Tensor:
        """Every caller gets the same memory, so views stay views and savers recognise a tied weight."""
        if self.plain is not None:
            return self.plain
        if self._decoded is None or (values := self._decoded()) is None:
            with torch.inference_mode(False):
                values = self._decode()
            self._decoded = weakref.ref(values)
        return values

    def _decode(self) -> Tensor:
        if self.packed is not None:
            return self.packed.unpack(0, "linear")
        assert self.rows is not None
        return self.rows.read()

    def writable(self) -> Tensor:
        self.plain, self.packed, self.rows = self.values(), None, None
        return self.plain

    def read_into(self, target: Tensor) -> Tensor:
        return target.copy_(self.values())

    def unfreeze(self, weight: FrozenWeight) -> None:
        if self.plain is None:
            require_memory(weight.nbytes, "a dense weight that requires a gradient", _HOW_TO_FREEZE)
        _become(weight, self.writable(), requires_grad=True)

    def __str__(self) -> str:
        return "decoded" if self.plain is not None else str(self.packed.weight_format) if self.packed else "in its file"


class _Part(Source):
    """A view of the values of `whole`. It keeps them in memory, so that a write to it reaches the weight."""

    def __init__(self, whole: DenseSource, view: Tensor) -> None:
        self.whole, self.view, self.shape, self._held = whole, view, view.shape, whole.values()

    def values(self) -> Tensor:
        return self.view

    def writable(self) -> Tensor:
        self.whole.writable()
        return self.view

    def read_into(self, target: Tensor) -> Tensor:
        return target.copy_(self.view)

    def unfreeze(self, weight: FrozenWeight) -> None:
        _become(weight, self.writable(), requires_grad=True)


class DenseWeight(FrozenWeight):
    """It is BF16 and on the CPU. A copy or a conversion of it is an ordinary tensor."""

    source: DenseSource | _Part

    @staticmethod
    def __new__(cls: type, source: DenseSource | _Part) -> "DenseWeight":
        is_view = isinstance(source, _Part)
        like = source.values() if is_view else torch.empty(source.shape, dtype=torch.bfloat16, device="meta")
        self = tensor_without_data(cls, like, torch.device("cpu"))
        self.source = source
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, DenseWeight) and (result := _without_decoding(op, *args, **kwargs)) is not None:
            return result
        if writes := op.overloadpacket.__name__.endswith("_"):
            map_aggregate(first, _make_writable)
        map_aggregate(kwargs.get("out"), _make_writable)
        plain = map_aggregate(args, _values)
        result = op(*plain, **map_aggregate(kwargs, _values))
        if not isinstance(first, DenseWeight) or not (writes or op.is_view):
            return result
        whole = first.source.whole if isinstance(first.source, _Part) else first.source
        if isinstance(result, Tensor):
            return first if writes else DenseWeight(_Part(whole, result))
        return [DenseWeight(_Part(whole, part)) for part in result]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif not (isinstance(value, DenseWeight) and value.source is self.source):
            _become(self, value.source.writable() if isinstance(value, DenseWeight) else value, self.requires_grad)

    def _saved(self) -> Tensor:
        """An address must stay valid, so a tensor that has been asked for one keeps the values."""
        vars(self)["_held"] = values = self.source.values()
        return values

    def data_ptr(self) -> int:
        return self._saved().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return super().untyped_storage() if torch.compiler.is_compiling() else self._saved().untyped_storage()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if isinstance(self, nn.Parameter):
            return _parameter, (self.source, self.requires_grad)
        return self._saved().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        source = self.source
        twin = (
            DenseWeight(DenseSource(source.shape, source.packed, source.rows, source.in_layer))
            if isinstance(source, DenseSource) and source.plain is None
            else self.unpack()
        )
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.source.view) if isinstance(self.source, _Part) else super().__repr__()


def _parameter(source: DenseSource, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(DenseWeight(source), requires_grad)


def _values(value: Any) -> Any:
    return value.source.values() if isinstance(value, DenseWeight) else value


def _make_writable(value: object) -> None:
    if isinstance(value, DenseWeight):
        value.source.writable()


def _without_decoding(op: Op, weight: DenseWeight, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result of an op that leaves no decoded values behind. None for any other."""
    source, packet = weight.source, op.overloadpacket
    if packet in (aten.detach, aten.alias):
        return DenseWeight(source)
    if packet in READ_NO_VALUES:
        return new_like(op, weight, *args, **kwargs)
    if isinstance(source, _Part) or source.plain is not None:
        return None
    if packet is aten.embedding and source.rows is not None:
        return source.rows.look_up(args[0])
    if packet is aten.copy_:  # Restoring a checkpoint must not change what a frozen layer multiplies by.
        given = args[0]
        if getattr(given, "source", None) is source or torch.equal(weight, given.to(weight).expand(weight.shape)):
            return weight
    return None


def _become(weight: FrozenWeight, values: Tensor, requires_grad: bool) -> None:
    """That very object becomes the ordinary tensor, since several modules and an optimizer may hold it."""
    with torch.inference_mode(False):
        ordinary = nn.Parameter(values, False) if isinstance(weight, nn.Parameter) else values.detach()
    own = ("source", "_awaits_training", "_held", "_is_param")
    vars(ordinary).update({name: value for name, value in vars(weight).items() if name not in own})
    try:
        torch.utils.swap_tensors(weight, ordinary.requires_grad_(requires_grad))
    except RuntimeError as error:
        cause = "a dense weight cannot be decoded while a view of it, or a graph that used it, is still alive"
        raise RuntimeError(f"{cause}: call requires_grad_() on it before those are made") from error


def decode_trained(parameters: Iterable[object]) -> None:
    """Makes ordinary parameters of the dense weights that require a gradient."""
    for one in parameters:
        if isinstance(one, DenseWeight) and one.requires_grad:
            one.requires_grad_()


def in_use(weight: Tensor) -> Tensor:
    """What a layer's call should take for its `weight`: ordinary values if they are written or need a gradient."""
    if not isinstance(weight, DenseWeight):
        return weight
    if weight._awaits_training and torch.is_grad_enabled():
        return _decoded_for_training(weight)
    source = weight.source
    return source.plain if isinstance(source, DenseSource) and source.plain is not None else weight


@torch.compiler.disable
def _decoded_for_training(weight: DenseWeight) -> Tensor:
    return weight.requires_grad_()
