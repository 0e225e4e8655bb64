"""Rows that hold several examples, in models that would let them leak into each other.

Collators mark the examples with `seq_idx`, with `cu_seq_lens_q`, or with `position_ids` that start again. Attention
reads only the last, recurrent layers and indexers only the first two, and some layers none. A hook completes the marks
where the layers follow them, and refuses the row elsewhere.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from kt_kernel.models.dense._compressor import Compressor
from kt_kernel.models.dense._delta_rule import is_delta_layer
from kt_kernel.models.dense._modules import stock_class
from kt_kernel.models.dense._ngrams import NGrams
from kt_kernel.models.dense._recurrent import Recurrent

_MARKS = ("position_ids", "seq_idx", "cu_seq_lens_q")
CACHES = ("cache", "past_key_values", "cache_params")
# The `layer_types` that need no mark but the positions.
_PLAIN = {f"{kind}_attention" for kind in ("full", "sliding", "chunked", "window", "reference_sliding")}
_PLAIN |= {"attention", "moe", "mlp"}
_INDEXED = "indexed_attention"
_COMPRESSED = {"compressed_sparse_attention", "heavily_compressed_attention"}
# Their attention looks for examples only in positions of four kinds, of which the text's come first.
_FOUR_KINDS = ("ernie4_5_vl_moe_text", "glm4v_moe_text")


def keep_examples_apart(model: nn.Module) -> None:
    """Hooks each language backbone in `model` that has such layers."""
    for backbone in filter(_needs_more_than_positions, backbones_of(model)):
        backbone.register_forward_pre_hook(_complete_marks, with_kwargs=True)


def backbones_of(model: nn.Module) -> list[PreTrainedModel]:
    """The models in `model` that run a list of layers on text."""
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [one for one in models if "input_ids" in _parameters_of(one) and layers_of(one)]


def _needs_more_than_positions(backbone: Any) -> bool:
    return bool(mixers_of(backbone) or unusual_kinds(backbone) or backbone.config.model_type in _FOUR_KINDS)


def layers_of(backbone: nn.Module) -> list[nn.Module]:
    return [layer for child in backbone.children() if isinstance(child, nn.ModuleList) for layer in child]


def mixers_of(backbone: nn.Module) -> list[nn.Module]:
    """The parts of its layers that have a convolution along the tokens, which PEFT may have wrapped."""
    parts = (part for layer in layers_of(backbone) for part in layer.modules())
    owners = (part for part in parts if not isinstance(part, nn.ModuleDict) and not hasattr(part, "base_layer"))
    return [part for part in owners if any(map(_is_convolution, part.children()))]


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Conv1d)


def unusual_kinds(backbone: Any) -> set[str]:
    return set(getattr(backbone.config, "layer_types", None) or ()) - _PLAIN


def _selects_keys(backbone: nn.Module) -> bool:
    return bool(unusual_kinds(backbone) & {_INDEXED, *_COMPRESSED})


def takes_one_packed_row(model: nn.Module) -> bool:
    """Whether the examples of a packed batch must all be in one row."""
    return any(map(_selects_keys, backbones_of(model)))


def _has_our_compressors(backbone: nn.Module) -> bool:
    compressors = [part for part in backbone.modules() if type(part).__name__.endswith("Compressor")]
    return bool(compressors) and all(isinstance(part, Compressor) for part in compressors)


def _follows_marks(backbone: nn.Module, tokens: Tensor, has_seq_idx: bool) -> bool:
    """No recurrent layer of transformers does on a CPU. On a GPU its kernels do, or it refuses the marks itself."""
    if not (mixers := mixers_of(backbone)):
        return unusual_kinds(backbone) <= {_INDEXED, *(_COMPRESSED if _has_our_compressors(backbone) else ())}
    if not all(inspect.getfullargspec(inspect.unwrap(stock_class(mixer).forward)).varkw for mixer in mixers):
        return False
    if tokens.is_cpu:
        return all(isinstance(mixer, Recurrent | NGrams) for mixer in mixers)
    return has_seq_idx or all(map(is_delta_layer, mixers))


def _parameters_of(backbone: nn.Module) -> list[str]:
    return list(inspect.signature(type(backbone).forward).parameters)[1:]


def named_arguments(backbone: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters_of(backbone), args, strict=False)) | kwargs if args else dict(kwargs)


def _complete_marks(backbone: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    given = named_arguments(backbone, args, kwargs) if len(args) > 1 else kwargs
    if all(given.get(name) is None for name in _MARKS):
        return None
    if any(given.get(name) is not None for name in CACHES) and all(given.get(name) is None for name in _MARKS[1:]):
        return None  # as in `generate`
    complete = torch.compiler.disable(_completed) if torch.compiler.is_compiling() else _completed
    return (), complete(backbone, named_arguments(backbone, args, kwargs))


def _text_positions(positions: Tensor | None) -> Tensor | None:
    """Models that take pictures have three kinds of position, and may have the text's before them."""
    if positions is None or positions.dim() == 2:
        return positions
    return positions[0] if positions.dim() == 3 and len(positions) == 4 else None


def _starts(given: dict[str, Any], tokens: Tensor) -> Tensor:
    """For each token, whether an example begins there."""
    starts = torch.zeros(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    if (examples := given.get("seq_idx")) is not None:
        starts[:, 1:] = examples.diff() != 0
    elif (offsets := given.get("cu_seq_lens_q")) is not None:
        starts.view(-1)[offsets[offsets < starts.numel()].long()] = True
    elif (positions := _text_positions(given.get("position_ids"))) is not None:
        starts[:, 1:] = positions.diff() <= 0
    if isinstance(mask := given.get("attention_mask"), Tensor) and mask.shape == starts.shape:
        present = mask != 0  # the positions of padding mean nothing
        starts &= present & (present.cumsum(1) > 1)
    starts[:, 0] = True
    return starts


def _completed(backbone: Any, given: dict[str, Any]) -> dict[str, Any]:
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or not (starts := _starts(given, tokens))[:, 1:].any():
        return given
    refusal = f"{type(backbone).__name__} cannot keep the examples of a packed row apart"
    if any(given.get(name) is not None for name in CACHES):
        raise ValueError(f"{refusal} with a cache: leave the cache out")
    if not _follows_marks(backbone, tokens, given.get("seq_idx") is not None):
        raise ValueError(f"{refusal}, since its layers carry state along the row: turn packing and padding_free off")
    if len(tokens) > 1 and _selects_keys(backbone):
        raise ValueError(f"{refusal} in a batch of several rows: use a batch size of 1, or TRL's padding_free")
    if isinstance(mask := given.get("attention_mask"), Tensor) and mask.dim() == 2:
        if not mask.all():
            raise ValueError(f"{refusal} under a padding mask: leave attention_mask out")
        given["attention_mask"] = None

    positions = _text_positions(given.get("position_ids"))
    if positions is None or (starts[:, 1:] & (positions.diff() == 1)).any():
        if given.get("position_ids") is not None and given["position_ids"].dim() != 2:
            raise ValueError(f"{refusal} unless the text's position_ids start again with each example")
        places = torch.arange(starts.shape[1], device=starts.device)
        given["position_ids"] = places - (places * starts).cummax(1).values
    if backbone.config.model_type in _FOUR_KINDS and given["position_ids"].dim() == 2:
        given["position_ids"] = given["position_ids"].expand(4, *starts.shape)
    if given.get("seq_idx") is None:
        given["seq_idx"] = (starts.cumsum(1) - 1).int()
    if given.get("cu_seq_lens_q") is None:
        offsets = F.pad(starts.flatten().nonzero().flatten(), (0, 1), value=starts.numel()).int()
        longest = int(offsets.diff().max())
        given |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}
    return given | {"use_cache": False}  # with a cache, attention would not look at the positions
