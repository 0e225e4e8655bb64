"""Finds the positions of a batch on which no loss depends, so that the decoder layers can leave them out.

A hook on the backbone chooses the positions, and hands them to the layers as a keyword argument, which gradient
checkpointing passes to the repeat as well.
"""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.masking_utils import create_causal_mask

from kt_kernel.models._beginnings import shared_origins
from kt_kernel.models._experts import PackedLinearExperts, offloaded_modules
from kt_kernel.models._packing import CACHES, backbones_of, layers_of, mixers_of, named_arguments, unusual_kinds
from kt_kernel.models._positions import Positions, layer_positions, model_call, setting
from kt_kernel.models._replay import run_layer
from kt_kernel.models.dense._attention import Attention
from kt_kernel.models.dense._delta_rule import is_delta_layer
from kt_kernel.models.dense._modules import KernelModule
from kt_kernel.models.dense._recurrent import Recurrent
from kt_kernel.models.dense._streams import writing_streams
from kt_kernel.ops._selection import Selection
from kt_kernel.ops.dense._head import IGNORED
from kt_kernel.ops.dense._threads import Threads

# A caller that knows of rows with a common beginning gives the `origins` of a `Selection` under this keyword.
ORIGINS = "kt_moe_origins"
_POSITIONS = "kt_moe_positions"
_QUERY_SIDE = ("q_proj", "q_b_proj", "o_proj")
_SKIPPED_GRADIENT = (
    "the loss depends on padded positions, which kt-moe did not compute: leave them out of the loss, pass the model "
    "`labels` that name them, or pass output_hidden_states=True to have every position computed"
)


class DecoderLayer(KernelModule):
    """Its `forward` is inside the layer's checkpoint, where a hook would be outside."""

    part = "decoder layer"

    def forward(self, *args: object, **kwargs: Any) -> object:
        positions = kwargs.pop(_POSITIONS, None)
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        with writing_streams(self, args):
            if positions is None:
                return run_layer(self, super().forward, args, kwargs)
            with setting(layer_positions, positions):
                return super().forward(*args, **kwargs)


def skip_padding(model: nn.Module, threads: Threads) -> None:
    """For the causal backbone in `model` that has our experts.

    If other parts have experts too, as a diffusion model's decoder does, they may read any of its positions.
    """
    experts = set(offloaded_modules(model).values())
    for backbone in backbones_of(model):
        layers = layers_of(backbone)
        parts = [part for layer in layers for part in layer.modules()]
        attentions = [part for part in parts if type(part).__name__.endswith("Attention")]
        is_causal = all(getattr(part, "is_causal", True) for part in attentions)
        takes_keywords = inspect.getfullargspec(inspect.unwrap(type(backbone).forward)).varkw
        if not (is_causal and takes_keywords and experts and experts.issubset(parts)):
            continue
        if not any(isinstance(layer, KernelModule) or "forward" in vars(layer) for layer in layers):
            for layer in layers:
                DecoderLayer.adopt(layer, threads)
            backbone.register_forward_pre_hook(_choose_positions, with_kwargs=True)
            backbone.register_forward_hook(_guard_gradient, with_kwargs=True)


def note_calls(model: nn.Module) -> None:
    """Lets the backbone inside `model`, a language model or PEFT's wrapper of one, see the labels."""
    if any(isinstance(module, DecoderLayer) for module in model.modules()):
        model.register_forward_pre_hook(_note_call, with_kwargs=True)
        model.register_forward_hook(_forget_call, always_call=True)


def _note_call(_model: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        model_call.set(kwargs)


def _forget_call(*_: object) -> None:
    if not torch.compiler.is_compiling():
        model_call.set(None)


def _choose_positions(backbone: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return None
    positions = _positions(backbone, named_arguments(backbone, args, kwargs), model_call.get() or {})
    kwargs = {name: value for name, value in kwargs.items() if name != ORIGINS}
    return args, kwargs if positions is None else kwargs | {_POSITIONS: positions}


def _positions(backbone: Any, given: Mapping[str, Any], call: Mapping[str, Any]) -> Positions | None:
    """`given` are the backbone's arguments, and `call` the language model's. None if every position is computed."""

    def asks(name: str) -> bool:
        return bool(getattr(backbone.config, name, False) if given.get(name) is None else given[name])

    if asks("output_hidden_states") or asks("output_attentions"):
        return None
    if caches := [given[name] for name in CACHES if given.get(name) is not None]:
        return _prompt_positions(backbone, given, caches[0])
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or tokens.numel() == 0 or (present := _present(given, call, tokens.shape[:2])) is None:
        return None
    labelled = _labelled(call, present.shape)
    # TRL's head returns no logits, and the scores of the labelled positions only.
    reads_labelled = labelled is not None and bool(call.get("fused_lm_head"))
    if labelled is None:
        labelled = F.pad(present[:, 1:], (0, 1))  # with left padding, the last pad predicts the first token
    balances = asks("output_router_logits")  # that loss takes every token's routing, in every layer
    seen = labelled | (present & _up_to_last(labelled) if reads_labelled and not balances else present)
    if seen.all() and not reads_labelled and ORIGINS not in given:
        return None

    is_leaky = _lets_padding_leak(backbone, len(present))
    seen = _up_to_last(seen) if is_leaky else seen
    # A padded query may see no key. Under an additive mask it then averages all the values of its row.
    if (rows := (seen & ~present).any(1, keepdim=True)).any() and (is_leaky or _blind_queries_see_all(backbone)):
        seen = seen | rows
    read = labelled if reads_labelled and not is_leaky else seen
    if not read.any():
        return None  # the loss must still reach every adapter
    origins = None if given.get(ORIGINS) is None else given[ORIGINS].cpu()
    if origins is None and reads_labelled and not is_leaky and not rows.any():
        origins = shared_origins(backbone, given)
    everywhere = Selection(seen, origins)
    if read is seen:
        return Positions(everywhere, everywhere, frozenset())
    return Positions(everywhere, Selection(read, origins), _last_modules(layers_of(backbone)[-1], balances))


def _prompt_positions(backbone: nn.Module, given: Mapping[str, Any], cache: Any) -> Positions | None:
    """`generate` begins with an empty cache. A prompt that it is to answer several times is computed once."""
    ids = given.get("input_ids")
    if torch.is_grad_enabled() or ids is None or ids.shape[-1] == 1 or not isinstance(cache, DynamicCache):
        return None
    if mixers_of(backbone) or unusual_kinds(backbone) or cache.get_seq_length():
        return None
    if isinstance(given.get("attention_mask"), Mapping) or (origins := shared_origins(backbone, given)) is None:
        return None
    everywhere = Selection(torch.ones_like(origins, dtype=torch.bool), origins)
    return Positions(everywhere, everywhere, frozenset())


def _present(given: Mapping[str, Any], call: Mapping[str, Any], shape: torch.Size) -> Tensor | None:
    """Which positions are no padding. None under a mask of another kind, which may let any position see any other."""
    if (mask := given.get("attention_mask")) is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    if isinstance(mask, Mapping):  # a model that takes pictures has made each kind of layer's mask from the call's
        mask = call.get("attention_mask")
    return mask.cpu() != 0 if isinstance(mask, Tensor) and mask.shape == shape and not mask.is_meta else None


def _labelled(call: Mapping[str, Any], shape: torch.Size) -> Tensor | None:
    """Which positions predict a label. None if the call does not say."""
    targets = call.get("shift_labels")
    if targets is None and isinstance(labels := call.get("labels"), Tensor) and labels.shape == shape:
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return targets.cpu() != IGNORED if isinstance(targets, Tensor) and targets.shape == shape else None


def _up_to_last(flags: Tensor) -> Tensor:
    return flags.flip(1).cumsum(1).flip(1) > 0


def _lets_padding_leak(backbone: nn.Module, batch: int) -> bool:
    """Whether a position may depend on the padding before it, as through a convolution or a pooled block of keys.

    The layers of our scan set their padding to zero, though in older versions of transformers not for a single row.
    """
    mixers, kinds = mixers_of(backbone), unusual_kinds(backbone)
    if mixers and batch > 1 and all(map(_stops_padding, mixers)):
        return bool(kinds - {"linear_attention"})
    return bool(mixers or kinds)


def _stops_padding(mixer: nn.Module) -> bool:
    return not mixer.passes_padding_on() if isinstance(mixer, Recurrent) else is_delta_layer(mixer)


def _blind_queries_see_all(backbone: Any) -> bool:
    """Whether the masks are additive, and attention has no sinks to take a blind query's weight."""
    if any(getattr(part, "sinks", None) is not None for part in layers_of(backbone)[0].modules()):
        return False
    parameters = inspect.signature(create_causal_mask).parameters
    no_cache: dict[str, Any] = {next(name for name in CACHES if name in parameters): None}
    mask = create_causal_mask(backbone.config, torch.zeros(1, 2, 1), torch.tensor([[False, True]]), **no_cache)
    return isinstance(mask, Tensor) and mask.is_floating_point()


def _last_modules(layer: nn.Module, balances: bool) -> frozenset[nn.Module]:
    """Those of the last layer that come after its keys and values, and with `balances` after its router too."""
    layer = next((part for part in layer.modules() if isinstance(part, DecoderLayer)), layer)  # it may have a wrapper
    experts = {part for part in layer.modules() if isinstance(part, PackedLinearExperts)}
    if balances:
        return frozenset(experts)
    blocks = [child for child in layer.children() if not experts.isdisjoint(child.modules())]
    attentions = [part for part in layer.modules() if isinstance(part, Attention)]
    if len(attentions) != 1:
        attentions = []
    blocks += [child for one in attentions for name, child in one.named_children() if name in _QUERY_SIDE]
    return frozenset([*attentions, *(part for block in blocks for part in block.modules())])


def _guard_gradient(_backbone: nn.Module, _args: object, kwargs: dict[str, Any], output: Any) -> None:
    """Without labels, only the gradient can show that a loss reads the positions that were left out."""
    if (positions := kwargs.get(_POSITIONS)) is not None and output[0].requires_grad:
        output[0].register_hook(partial(_require_none_at, positions.read.skipped))


def _require_none_at(skipped: Tensor, grad: Tensor | None) -> None:
    if grad is not None and grad.shape[:2] == skipped.shape and (grad[skipped].abs() > 0).any():
        raise RuntimeError(_SKIPPED_GRADIENT)
