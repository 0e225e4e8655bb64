"""A model's logits on every tier, against stock transformers in FP32."""

import copy
import gc
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

import kt_kernel
from kt_kernel import _core
from kt_kernel.base._machine import fit_torch_to_quota
from kt_kernel.models._quiet import bars_on_terminals_only, errors_only
from kt_kernel.models._recognition import meta_model, offloadable
from kt_kernel.ops._memory import require_memory

_STEPS = ("prefill", "decode")
REFERENCE, STOCK_BF16 = "stock FP32", "stock BF16"
_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.02, 0.1


@dataclass(frozen=True)
class Difference:
    """`token` is predicted after the last position; the reference rates it `shortfall` below its own choice."""

    largest: float
    relative: float
    not_finite: int
    token: int
    shortfall: float

    def verdict(self, tolerance: float) -> str:
        """Errors of `tolerance` can swap two tokens that the reference all but ties."""
        if self.not_finite or not self.relative <= tolerance or not self.shortfall <= 4 * tolerance:
            return "MISMATCH"
        return "ok, near tie" if self.shortfall else "ok"


def compare(logits: torch.Tensor, reference: torch.Tensor) -> Difference:
    """Both are [positions, vocabulary]. Relative figures are in units of the reference's spread over the vocabulary."""
    token = int(logits[-1].argmax())
    centred = reference - reference.mean(-1, keepdim=True)
    return Difference(
        largest=float((logits - reference).abs().max()),
        relative=float((logits - reference).norm() / centred.norm()),
        not_finite=int((~logits.isfinite()).sum()),
        token=token,
        shortfall=float((reference[-1].max() - reference[-1, token]) / reference[-1].std()),
    )


def default_tolerance(stock_errors: list[float]) -> float:
    """Capped: one flipped route can take stock BF16 so far off that any answer would pass."""
    return min(max(_LEAST_TOLERANCE, *(2 * error for error in stock_errors)), _MOST_TOLERANCE)


@torch.no_grad()
def _logits(model: PreTrainedModel, prompt: torch.Tensor, token: torch.Tensor | None = None) -> list[torch.Tensor]:
    """Of the prompt, then of `token` (by default the predicted one) through the cache."""
    prefill = model.eval()(input_ids=prompt, use_cache=True)
    token = prefill.logits[0, -1].argmax() if token is None else token
    decode = model(input_ids=token.view(1, 1), cache=prefill.cache, use_cache=True)
    return [output.logits[0].float() for output in (prefill, decode)]


def keep_layers(config: PreTrainedConfig, count: int) -> None:
    text = config.get_text_config(decoder=True)
    total = text.num_hidden_layers
    if count > total:
        raise ValueError(f"--layers is {count}, but the model has only {total}")
    for name, value in list(vars(text).items()):
        if "layer" in name and isinstance(value, list) and len(value) == total:
            setattr(text, name, value[:count])
    text.num_hidden_layers = count


def _load_stock(model_class: Any, name: str, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """With plain weights: a quantised checkpoint is decoded by transformers, independently of our decoders."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        if isinstance(getattr(part, "quantization_config", None), dict):
            part.quantization_config["dequantize"] = True
    # transformers' default, a grouped GEMM, refuses sizes that are not multiples of 16 bytes.
    model, report = model_class.from_pretrained(
        name, config=config, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"there is no reference: stock transformers finds no {missing[0]} in {name}")
    return torch.nn.Module.float(model) if dtype == torch.float32 else model


@bars_on_terminals_only()
@errors_only()  # Or every load would list the tensors that --layers leaves out.
def differences(
    name: str, config: PreTrainedConfig, prompt: torch.Tensor, keywords: dict[str, Any]
) -> dict[str, dict[str, Difference]]:
    """By engine and step. `keywords` are the load options of our models.

    One model is in memory at a time. Ours keep FP32 dense layers, so any difference comes from the experts.
    """
    fit_torch_to_quota()  # The stock models run first.
    skeleton = meta_model(copy.deepcopy(config), trust_remote_code=False)
    offloadable(skeleton)
    require_memory(4 * skeleton.num_parameters(), "the stock model in FP32", "check its first layers, with --layers")
    stock = partial(_load_stock, type(skeleton), name, config)

    def ours(tier: str) -> PreTrainedModel:
        _core.force_isa(tier)
        return kt_kernel.from_pretrained(name, config=copy.deepcopy(config), dtype=torch.float32, **keywords)

    results = {REFERENCE: _logits(stock(torch.float32), prompt)}
    token = results[REFERENCE][0][-1].argmax()
    gc.collect()
    results[STOCK_BF16] = _logits(stock(torch.bfloat16), prompt, token)
    try:
        for tier in _core.available_isas():
            gc.collect()
            results[f"kt-moe {tier}"] = _logits(ours(tier), prompt, token)
    finally:
        _core.force_isa("")
    wanted = results[REFERENCE]
    return {engine: dict(zip(_STEPS, map(compare, logits, wanted), strict=True)) for engine, logits in results.items()}
