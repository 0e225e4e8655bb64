"""Latent attention's `expand_kv`, with its tensors in the order of the tokens, as our attention takes them.

The stock method writes the keys head by head into an empty tensor, so backward copies their gradient three times.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kt_kernel.models.dense._forwards import Function
from kt_kernel.models.dense._trials import agree, stand_in, trial_values

_verdicts: dict[Function, bool] = {}


def expand_by_token(layer: Any, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """From [batch, 1, length, width] to the keys and values, [batch, heads, length, width]. Keys end with `rotated`."""
    widths = [layer.qk_nope_head_dim, layer.v_head_dim]
    keys, values = layer.kv_b_proj(latent).view(len(latent), latent.shape[2], -1, sum(widths)).split(widths, -1)
    keys = torch.cat([keys, rotated.transpose(1, 2).expand(*keys.shape[:3], -1).to(keys.dtype)], -1)
    return keys.transpose(1, 2), values.transpose(1, 2)


def expands_as_usual(stock: Function, layer: nn.Module) -> bool:
    if stock not in _verdicts:
        widths = {"qk_nope_head_dim": 3, "qk_rope_head_dim": 2, "v_head_dim": 4}
        trial = stand_in(layer, **widths, kv_b_proj=nn.Identity())
        inputs = trial, trial_values(2, 1, 5, 14), trial_values(2, 1, 5, 2)
        _verdicts[stock] = agree(partial(stock, *inputs), expand_by_token(*inputs))
    return _verdicts[stock]
