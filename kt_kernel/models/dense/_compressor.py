"""DeepSeek-V4's compressors, which pool groups of tokens into one key each, and say which of those a query sees."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import masking_utils

from kt_kernel.models.dense._forwards import Function, Names, reused_copy
from kt_kernel.models.dense._modules import KernelModule
from kt_kernel.models.dense._pooling import UNCACHED, our_pooling
from kt_kernel.models.dense._recurrent import example_lengths
from kt_kernel.models.dense._rotary import our_rotary
from kt_kernel.models.dense._selected import can_defer, indices_of, our_selection_masks, selection_mask, shifted
from kt_kernel.ops.dense._threads import Threads

_PARAMETERS = ["hidden_states", "q_residual", "position_ids", "attention_mask", "cache", "kwargs"]


def _our_functions(threads: Threads, names: Names) -> Names:
    return our_rotary(threads, names) | our_pooling(threads, names) | our_selection_masks(names)


def _on_each_example(compress: Function, lengths: Sequence[int], *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """The keys of a packed row, and each query's list of them. A group begins with each example."""
    examples = zip(*(tensor.split(list(lengths), 1) for tensor in tensors), strict=True)
    counts = torch.arange(max(lengths) + 1, device=tensors[0].device)[None]
    keys, masks = zip(*(compress(*one, counts[:, : one[0].shape[1] + 1]) for one in examples), strict=True)
    firsts = accumulate((one.shape[2] for one in keys), initial=0)
    lists = [shifted(indices_of(mask), first) for mask, first in zip(masks, firsts, strict=False)]
    longest = max(one.shape[2] for one in lists)
    return torch.cat(keys, 2), torch.cat([F.pad(one, (0, longest - one.shape[2]), value=-1) for one in lists], 1)


class Compressor(KernelModule):
    part = "selected keys"

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        if not (type(module).__name__.endswith("Compressor") and hasattr(masking_utils, "build_selection_mask")):
            return False
        return list(inspect.signature(module.forward).parameters) == _PARAMETERS

    def forward(
        self,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        tensors = hidden_states, q_residual, position_ids
        if (lengths := example_lengths(hidden_states, kwargs)) is not None and len(lengths) > len(hidden_states):
            keys, indices = _on_each_example(self._compress, lengths, *tensors)
        else:
            keys, mask = self._compress(*tensors, attention_mask, *args, **kwargs)
            if not can_defer(mask):
                return keys, mask
            indices = indices_of(mask)
        return keys, selection_mask(masking_utils.build_selection_mask, indices, keys.shape[2])

    def _compress(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        stock = self.stock_class.forward
        if torch.compiler.is_compiling():
            return stock(self, *args, **kwargs)
        caches = *args[4:], kwargs.get("cache"), kwargs.get("past_key_values")
        kwargs[UNCACHED] = all(cache is None for cache in caches)
        forward: Function = reused_copy(stock, _our_functions, self.kernel_threads)
        return forward(self, *args, **kwargs)
