"""A linear layer with its LoRA, in one op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kt_kernel import _core
from kt_kernel.ops._store import core_of
from kt_kernel.ops._tensors import empty
from kt_kernel.ops.dense._operands import refuse_second_derivative, share_rows
from kt_kernel.ops.dense._threads import runtime_of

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
    packed_shape: Sequence[int] = ()  # if there is one, `weight` is the handle of a `PackedLinear` of this shape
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

    def save(self, ctx: Any, *others: Tensor | None) -> None:
        ctx.save_for_backward(*self[:5], *others)
        ctx.settings = self[5:]

    @classmethod
    def saved(cls, ctx: Any) -> tuple[Any, ...]:
        """The layer, then the others."""
        tensors = ctx.saved_tensors
        return cls(*tensors[:5], *ctx.settings), *tensors[5:]

    def _for_core(self) -> tuple[_core.Runtime, tuple[Any, ...]]:
        seed = 0 if self.seed is None else int(self.seed)
        plain, packed = (None, core_of(self.weight)) if self.packed_shape else (self.weight, None)
        settings = packed, self.scale, self.dropout, seed, self.int8_products
        return runtime_of(self.threads), (*share_rows(plain, *self.parameters[1:]), *settings)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the rank-wide products that `backward` needs."""
        projected = empty((len(x), self.rank), torch.float32)
        if self.dtype != torch.bfloat16:
            return F.linear(x, self.weight, self.bias), projected
        y = empty((len(x), self.shape[0]), self.dtype)
        _core.linear(*self._for_core(), *share_rows(x, projected if self.rank else None, y))
        return y, projected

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
            _core.linear_backward(*self._for_core(), rows, products, grad_rows, gradients)
        else:
            if grad_x is not None:
                torch.mm(grad_y, self.weight, out=grad_x)
            if grad_weight is not None and x is not None:
                grad_weight.addmm_(grad_y.T, x, beta=int(adds))
        for total, part in zip(small, (grad_bias, grad_a, grad_b), strict=True):
            if total is not None and part is not None and part is not total:
                total += part


LAYER_FIELDS = len(Layer._fields)

torch.library.define("kt_moe::linear", f"(Tensor x, {LAYER_SCHEMA}) -> (Tensor, Tensor)")
# Returns those of the gradients of x and the parameters that are wanted.
torch.library.define(
    "kt_moe::linear_backward",
    f"(Tensor? x, {LAYER_SCHEMA}, Tensor projected, Tensor grad_y, ScalarType x_dtype, bool[] wanted) -> Tensor[]",
)


@torch.library.impl("kt_moe::linear", "cpu")
def _forward(x: Tensor, *layer: Any) -> tuple[Tensor, Tensor]:
    return Layer(*layer).forward(x)


@torch.library.register_fake("kt_moe::linear")
def _fake_forward(x: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    layer = Layer(*fields)
    y = x.new_empty((x.shape[0], layer.shape[0]), dtype=layer.dtype)
    return y, x.new_empty((x.shape[0], layer.rank), dtype=torch.float32)


def wanted_gradients(layer: Layer, rows: int, x_dtype: torch.dtype, wanted: Sequence[bool], make: Any) -> list[Any]:
    """`make(shape, dtype)` for `x` and for each parameter, or None."""
    kinds = [
        ((rows, layer.shape[1]), x_dtype),
        *(t is not None and (t.shape, t.dtype) for t in layer.parameters),
    ]
    return [make(*kind) if want and kind else None for kind, want in zip(kinds, wanted, strict=True)]


def in_places(grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """With None for those that were not wanted."""
    given = list(grads)
    return [given.pop(0) if want else None for want in wanted]


@torch.library.impl("kt_moe::linear_backward", "cpu")
def _backward(x: Tensor | None, *arguments: Any) -> list[Tensor]:
    layer, (projected, grad_y, x_dtype, wanted) = Layer(*arguments[:LAYER_FIELDS]), arguments[LAYER_FIELDS:]
    grads = wanted_gradients(layer, len(grad_y), x_dtype, wanted, empty)
    layer.backward(x, projected, grad_y, grads)
    return [grad for grad in grads if grad is not None]


@torch.library.register_fake("kt_moe::linear_backward")
def _fake_backward(x: Tensor | None, *arguments: Any) -> list[Tensor]:
    layer, (_, grad_y, x_dtype, wanted) = Layer(*arguments[:LAYER_FIELDS]), arguments[LAYER_FIELDS:]
    grads = wanted_gradients(layer, grad_y.shape[0], x_dtype, wanted, lambda s, t: grad_y.new_empty(s, dtype=t))
    return [grad for grad in grads if grad is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, layer = inputs[0], Layer(*inputs[1:])
    reads_x = layer.weight.requires_grad or (layer.a is not None and layer.a.requires_grad)
    layer.save(ctx, x if reads_x else None, output[1])
    ctx.x_dtype = x.dtype
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_y is None:
        return (None,) * (1 + LAYER_FIELDS)
    layer, x, projected = Layer.saved(ctx)
    wanted = list(ctx.needs_input_grad[:5])
    grads = torch.ops.kt_moe.linear_backward(x, *layer, projected, grad_y, ctx.x_dtype, wanted)
    return *in_places(grads, wanted), *[None] * (LAYER_FIELDS - 4)


torch.library.register_autograd("kt_moe::linear", _differentiate, setup_context=_setup_context)
torch.library.register_autograd("kt_moe::linear_backward", refuse_second_derivative)


def linear(x: Tensor, layer: Layer) -> Tensor:
    """`x` has at least one row."""
    y, _ = torch.ops.kt_moe.linear(x.reshape(-1, x.shape[-1]), *layer)
    return y.view(*x.shape[:-1], -1)
