"""Linear layers that have a separate matrix for each group of heads, as DeepSeek-V4's `o_a_proj` does."""

from functools import partial

import torch
from torch import Tensor, nn

from kt_kernel.models._positions import project_selected
from kt_kernel.models.dense._modules import KernelModule, product_dtype
from kt_kernel.models.dense._trials import agree, stand_in, trial_values
from kt_kernel.ops.dense._grouped_linear import grouped_linear


class GroupedLinear(KernelModule):
    part = "linear, in groups"
    weight: Tensor
    n_groups: int

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        if not (isinstance(module, nn.Linear) and module.bias is None and hasattr(module, "n_groups")):
            return False
        x, weight = trial_values(1, 3, 2, 5), trial_values(2, 4, 5)
        trial = stand_in(module, weight=weight.flatten(0, 1), n_groups=2)
        return agree(partial(trial.forward, x), (x[..., None, :] * weight).sum(-1))

    def forward(self, x: Tensor) -> Tensor:
        weight, groups = self.weight, self.n_groups
        if x.shape[-2:] != (groups, weight.shape[1]) or x.numel() == 0 or product_dtype(x, weight) != torch.bfloat16:
            return super().forward(x)
        project = partial(grouped_linear, weight=weight.unflatten(0, (groups, -1)), threads=self.kernel_threads)
        return project_selected(self, project, x.flatten(-2)).unflatten(-1, (groups, -1))
