"""TRL's trainers pass a model's head by, and score its last hidden states with a function of their own.

On a CPU that function is given every position, with the ignored labels set to zero. So a hook notes the true labels as
the model is called, and our op then takes the function's place for that one call.
"""

import functools
import inspect
import sys
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kt_kernel.integrations._patches import Patch, Stock
from kt_kernel.models.dense._linear import plain_layer, threads_of
from kt_kernel.ops.dense._head import score_labels


class _Call(NamedTuple):
    """The arguments of `trl.kernels.ChunkedLogProbFunction`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None


_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}
_head_and_labels: ContextVar[tuple[Any, Tensor] | None] = ContextVar("head_and_labels", default=None)


def watch_labels(model: nn.Module) -> None:
    """Does nothing unless `model` has a head that we run."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    if head is not None and threads_of(head) is not None:
        model.register_forward_pre_hook(_note_labels, with_kwargs=True)


def _note_labels(model: Any, _: object, kwargs: dict[str, Any]) -> None:
    if kwargs.get("fused_lm_head") and not torch.compiler.is_compiling() and _patch_trl():
        shifted = kwargs.get("shift_labels")
        _head_and_labels.set((model.get_output_embeddings(), kwargs["labels"][:, 1:] if shifted is None else shifted))


@functools.cache
def _patch_trl() -> bool:
    """False unless the TRL that is calling has the function as we know it."""
    function = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    if function is None or tuple(inspect.signature(function.forward).parameters)[1:] != _Call._fields:
        return False
    Patch.TRL_HEAD.install(_score)
    return True


def _score(stock: Stock, function: type, *arguments: Any) -> tuple[Tensor | None, ...]:
    if torch.compiler.is_compiling() or (noted := _head_and_labels.get()) is None:
        return stock(function, *arguments)
    _head_and_labels.set(None)
    (head, labels), call = noted, _Call(*arguments)
    labels, threads = labels.flatten(), threads_of(head)
    layer = threads and plain_layer(call.hidden, call.weight, call.bias, threads)
    is_plain = call.support_ids is None and call.score_ids is None and _OUTPUTS.issuperset(call.outputs)
    if not (layer and is_plain and call.logit_scale > 0 and torch.equal(labels.clamp(min=0).cpu(), call.targets)):
        return stock(function, *arguments)

    cap = call.final_logit_softcapping or 0.0
    scores = score_labels(
        call.hidden, layer, labels, call.logit_scale / (cap or call.temperature), cap / call.temperature
    )
    entropy = _Entropy.apply(scores.entropy, functools.partial(stock, function), call[3:], *call[:3])
    found = {"entropy": entropy, "log_sum_sq_probs": None, "mean_logits": scores.mean_logit}
    found["is_top1"] = scores.best == call.targets
    return scores.log_probability, *(value if name in call.outputs else None for name, value in found.items()), None


class _Entropy(torch.autograd.Function):
    """Trainers mostly just log it. One that adds it to its loss gets the gradient from TRL's function."""

    @staticmethod
    def forward(ctx: Any, entropy: Tensor, stock: Stock, others: object, *tensors: Tensor | None) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.stock, ctx.others = stock, others
        ctx.autocast = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
        return entropy.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[3:]
        leaves = [t.detach().requires_grad_() if want else t for t, want in zip(ctx.saved_tensors, wanted, strict=True)]
        with torch.enable_grad(), ctx.autocast:
            entropy = ctx.stock(*leaves, *ctx.others)[1]
        entropy.backward(grad)
        return None, None, None, *(leaf.grad if want else None for leaf, want in zip(leaves, wanted, strict=True))
