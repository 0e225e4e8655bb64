"""Qwen4's layers of n-gram embeddings, whose dilated convolution would run on from one packed example into the next."""

import inspect
from typing import Any

from torch import Tensor, nn

from kt_kernel.models.dense._modules import KernelModule
from kt_kernel.models.dense._recurrent import example_lengths, on_each_example

_PARAMETERS = ["hidden_states", "input_ids", "cache", "conv_mask", "kwargs"]


class NGrams(KernelModule):
    """The stock class computes each example by itself."""

    part = "n-grams, by example"

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        is_named_so = type(module).__name__.endswith("PLELayer")
        return is_named_so and list(inspect.signature(module.forward).parameters) == _PARAMETERS

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor, cache: object, conv_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        stock = super().forward
        if cache is not None or (lengths := example_lengths(hidden_states, kwargs)) is None:
            return stock(hidden_states, input_ids, cache, conv_mask, **kwargs)
        tensors = hidden_states, input_ids, conv_mask
        return on_each_example(lambda hidden, ids, mask: stock(hidden, ids, None, mask), lengths, *tensors)
