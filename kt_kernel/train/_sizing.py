"""What training the experts' own weights needs, from a model on `meta`. Activations come on top."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from kt_kernel.models._options import Options
from kt_kernel.models._recognition import offloadable
from kt_kernel.ops._adamw import MOMENT_BYTES
from kt_kernel.ops._layout import Layout

_BF16, _FP32 = 2, 4


@dataclass(frozen=True)
class Need:
    """`trained` counts parameters, and the others bytes."""

    trained: int
    frozen_experts: int
    trained_experts: float  # with their gradients and moments
    dense: float  # likewise, and their adapters
    saved_model: int

    @property
    def memory(self) -> float:
        return self.frozen_experts + self.trained_experts + self.dense

    @property
    def checkpoint(self) -> float:
        return self.saved_model + self.trained * MOMENT_BYTES


class Sizing:
    def __init__(self, skeleton: PreTrainedModel, dense_dtype: torch.dtype) -> None:
        self.layouts: dict[str, Layout] = {
            finding.name: layout for finding, layout in offloadable(skeleton) if finding.tied_to is None
        }
        self._total, self._dense_size = skeleton.num_parameters(), dense_dtype.itemsize
        self.dense_parameters = self._total - sum(layout.num_weights for layout in self.layouts.values())

    def need(self, method: str, chosen: Mapping[str, int], weights: str, adapters: int, in_backward: bool) -> Need:
        """`chosen` has the number of trained experts in each layer that has any. The rest are held as `weights`.

        `adapters` counts the values in the adapters of the other layers.
        """

        def to_train(size: int) -> float:
            return size * (1 if in_backward else 2) + MOMENT_BYTES

        experts = frozen = 0
        for name, layout in self.layouts.items():
            experts += (count := chosen.get(name, 0)) * layout.num_weights // layout.num_experts
            frozen += Options(weights).packed_bytes(layout) if count < layout.num_experts else 0
        dense = self.dense_parameters * (to_train(self._dense_size) if method == "full" else self._dense_size)
        return Need(
            trained=experts + adapters + (self.dense_parameters if method == "full" else 0),
            frozen_experts=frozen,
            trained_experts=experts * to_train(_BF16),
            dense=dense + adapters * to_train(_FP32),
            saved_model=self._total * self._dense_size,
        )
