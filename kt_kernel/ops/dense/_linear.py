"""A linear layer with its LoRA, in one op."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from kt_kernel import _core
from kt_kernel.ops._decoding import is_decoding, one_op
from kt_kernel.ops._library import in_places, op, set_derivative
from kt_kernel.ops._plain import PlainMatrix
from kt_kernel.ops._store import held
from kt_kernel.ops._tensors import Allocate, empty, share, share_rows
from kt_kernel.ops.dense._threads import Threads, runtime_of

_LEAST_WIDENING = 16  # of a layer whose result is worth computing again, where ops are `recomputing`
LAYER_SCHEMA = (
    "Tensor weight, Tensor? bias, Tensor? a, Tensor? b, Tensor? seed, float scale, float dropout, "
    "ScalarType dtype, int[] threads, int[] packed_shape, bool int8_products"
)


class Layer(NamedTuple):
    """y = x weight^T + bias + scale drop(x) a^T b^T, in `dtype`. The ops take these fields after `x`.

    The kernels' products are BF16 ones. For an FP32 result PyTorch multiplies, with a plain weight and no adapter.
    """

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None
    seed: Tensor | None
    scale: float
    dropout: float
    dtype: torch.dtype
    threads: list[int]
    packed_shape: Sequence[int] = ()  # if there is one, `weight` is the handle of `Held` weights of this shape
    int8_products: bool = False

    @property
    def shape(self) -> Sequence[int]:
        return self.packed_shape or self.weight.shape

    @property
    def parameters(self) -> tuple[Tensor | None, ...]:
        return self[:4]

    @property
    def rank(self) -> int:
        return 0 if self.a is None else self.a.shape[0]

    def _plain_or_packed(
        self, core: PlainMatrix | _core.WeightStore | None
    ) -> tuple[Tensor | None, _core.WeightStore | None]:
        """`core` is what `held` gives for a handle."""
        if isinstance(core, PlainMatrix):
            return core.values, None
        return (None, core) if core else (self.weight, None)

    def _run(self, kernel: Callable[..., None], *arguments: object) -> None:
        seed = 0 if self.seed is None else int(self.seed)
        with held(self.weight) if self.packed_shape else nullcontext() as core:
            plain, packed = self._plain_or_packed(core)
            tensors = share_rows(plain, *self.parameters[1:])
            settings = packed, self.scale, self.dropout, seed, self.int8_products
            kernel(runtime_of(self.threads), (*tensors, *settings), *arguments)

    def results(self, rows: int, new: Allocate = empty) -> tuple[Tensor, Tensor]:
        """Room for y, and for the rank-wide products that `backward` needs."""
        return new((rows, self.shape[0]), self.dtype), new((rows, self.rank), torch.float32)

    def gradients(self, rows: int, x_dtype: torch.dtype, wanted: Sequence[bool], new: Allocate = empty) -> list[Any]:
        """Room for those of `x` and the parameters that are wanted, and None for the others."""
        kinds = [((rows, self.shape[1]), x_dtype), *(t is not None and (t.shape, t.dtype) for t in self.parameters)]
        return [new(*kind) if want and kind else None for kind, want in zip(kinds, wanted, strict=True)]

    def forward(self, x: Tensor, results: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        y, projected = results or self.results(len(x))
        if self.dtype == torch.bfloat16:
            self._run(_core.linear, *share_rows(x, projected if self.rank else None, y))
        elif self.bias is None:
            torch.mm(x, self.weight.T, out=y)
        else:
            torch.addmm(self.bias, x, self.weight.T, out=y)
        return y, projected

    def decode(self, x: Tensor) -> Tensor:
        """`forward` for an `x` that `is_decoding`, in its own shape. The result is BF16, and nothing is dropped."""
        with held(self.weight) if self.packed_shape else nullcontext() as core:
            plain, packed = self._plain_or_packed(core)
            arguments: list[Any] = [
                *share_rows(x, plain, self.bias, self.a, self.b),
                packed,
                self.scale,
                self.int8_products,
            ]
            y = _core.decode_linear(runtime_of(self.threads), *arguments)
        return from_dlpack(y)

    def backward(
        self, x: Tensor | None, projected: Tensor, grad_y: Tensor, grads: Sequence[Tensor | None], adds: bool = False
    ) -> None:
        """Fills those of the gradients of `x` and the parameters that are given. It `adds` only to the parameters'."""
        grad_x, grad_weight, *small = grads
        grad_bias, grad_a, grad_b = [torch.empty_like(t) if adds and t is not None else t for t in small]
        if grad_bias is not None:
            grad_bias.copy_(grad_y.sum(0, dtype=torch.float32))
        if self.dtype == torch.bfloat16:
            gradients = *share_rows(grad_x, grad_a, grad_b, grad_weight), adds
            rows, products, grad_rows = share_rows(x, projected if self.rank else None, grad_y)
            self._run(_core.linear_backward, rows, products, grad_rows, gradients)
        else:
            if grad_x is not None:
                torch.mm(grad_y, self.weight, out=grad_x)
            if grad_weight is not None and x is not None:
                grad_weight.addmm_(grad_y.T, x, beta=int(adds))
        for total, part in zip(small, (grad_bias, grad_a, grad_b), strict=True):
            if total is not None and part is not None and part is not total:
                total += part


def split_layer(arguments: Sequence[Any]) -> tuple[Layer, Sequence[Any]]:
    """The layer whose fields these begin with, and the rest."""
    return Layer(*arguments[: len(Layer._fields)]), arguments[len(Layer._fields) :]


@op("linear", f"(Tensor x, {LAYER_SCHEMA}) -> (Tensor, Tensor)")
def _forward(new: Allocate, x: Tensor, *fields: Any) -> Iterator[tuple[Tensor, Tensor]]:
    layer = Layer(*fields)
    yield (results := layer.results(x.shape[0], new))
    layer.forward(x, results)


@op(
    "linear_backward",
    f"(Tensor? x, {LAYER_SCHEMA}, Tensor projected, ScalarType x_dtype, Tensor grad_y, bool[] wanted) -> Tensor[]",
)
def _backward(new: Allocate, x: Tensor | None, *arguments: Any) -> Iterator[list[Tensor]]:
    layer, (projected, x_dtype, grad_y, wanted) = split_layer(arguments)
    grads = layer.gradients(grad_y.shape[0], x_dtype, wanted, new)
    yield [grad for grad in grads if grad is not None]
    layer.backward(x, projected, grad_y, grads)


def _keep(results: tuple[Tensor, Tensor], x: Tensor, *fields: Any) -> Sequence[object]:
    layer = Layer(*fields)
    reads_x = layer.weight.requires_grad or (layer.a is not None and layer.a.requires_grad)
    return x if reads_x else None, *layer, results[1], x.dtype


def _differentiate(grad_y: Tensor, wanted: Sequence[bool], *kept: Any) -> Sequence[Tensor | None]:
    return in_places(torch.ops.kt_moe.linear_backward(*kept, grad_y, wanted[:5]), wanted)


def _widens_much(_: Tensor, *fields: Any) -> bool:
    """As the layers of DeepSeek-V4's queries and of Qwen4's gates do. Such a result costs few products for its size."""
    outputs, inputs = Layer(*fields).shape
    return outputs >= _LEAST_WIDENING * inputs


set_derivative("linear", _keep, _differentiate, _widens_much)


@one_op
def decode_plain(
    x: Tensor, threads: Threads, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None, scale: float
) -> Tensor:
    """`Layer.decode` in fewer calls, for tensors that are all plain and contiguous."""
    factors = (None, None) if a is None or b is None else (to_dlpack(a), to_dlpack(b))
    arguments: tuple[Any, ...] = to_dlpack(x), to_dlpack(weight), share(bias), *factors, None, scale, False
    return from_dlpack(_core.decode_linear(threads.runtime, *arguments))


def linear(x: Tensor, layer: Layer) -> Tensor:
    """`x` has at least one row."""
    if is_decoding(x) and layer.dtype is torch.bfloat16 and not layer.dropout:
        return layer.decode(x)
    y, _ = torch.ops.kt_moe.linear(x.reshape(-1, x.shape[-1]), *layer)
    return y.view(*x.shape[:-1], -1)
