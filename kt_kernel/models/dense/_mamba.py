"""The Mamba-2 layers of Nemotron-H, Granite's hybrids and their kin."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from kt_kernel.models.dense._recurrent import Recurrent, Tokens, calls, parts_of
from kt_kernel.models.dense._trials import agree, stand_in, trial_values
from kt_kernel.ops.dense._scan import WIDTH_MULTIPLE
from kt_kernel.ops.dense._tokens import rms_norm

_PARTS = {"in_proj", "conv1d", "act", "dt_bias", "A_log", "D", "norm", "out_proj"}


def _gates_then_normalises_groups(norm: Any, groups: int, width: int) -> bool:
    (x, gate), weight = 3 * trial_values(2, 2, width), trial_values(width) + 2
    gated = (x * F.silu(gate)).unflatten(-1, (groups, -1))
    expected = F.rms_norm(gated, gated.shape[-1:], None, 0.25).flatten(-2) * weight
    attributes = {"weight": weight, "variance_epsilon": 0.25}
    return parts_of(norm) == {"weight"} and agree(
        partial(stand_in(norm, **attributes).forward, x, gate), expected, 1e-4
    )


class Mamba2(Recurrent):
    """The norm is an op of its own, because a group of heads may be spread over several threads of the scan."""

    part = "Mamba-2"

    @staticmethod
    def recognises(module: Any) -> bool:
        return (
            calls(module, "causal_conv1d_forward", "mamba2_scan_forward")
            and parts_of(module) == _PARTS
            and Mamba2.has_our_form(module)
            and _gates_then_normalises_groups(module.norm, module.n_groups, module.intermediate_size)
        )

    @classmethod
    def has_our_form(cls, layer: Any) -> bool:
        widths = layer.ssm_state_size, layer.head_dim
        return super().has_our_form(layer) and all(width % WIDTH_MULTIPLE == 0 for width in widths)

    def passes_padding_on(self: Any) -> bool:
        return getattr(self.in_proj, "bias", None) is not None

    def before_scan(self: Any, hidden_states: Tensor, mask: Tensor | None, cache: Any) -> tuple[Tokens, dict[str, Any]]:
        gate, mixed, dt = self.in_proj(hidden_states).split([self.intermediate_size, self.conv_dim, self.num_heads], -1)
        dt = F.softplus(dt.float() + self.dt_bias)
        # transformers leaves the limits out of a step of generation.
        if cache is None or dt.shape[1] > 1 or cache.get_recurrent_state(self.layer_idx) is None:
            dt = dt.clamp(*self.time_step_limit)
        # Stock zeroes the padding after the convolution too, so padding writes nothing and has an output of zero.
        tokens = Tokens(mixed, gate, -self.A_log.float().exp() * dt, self.zero_padding(dt, mask))
        return tokens, {"rule": "mamba", "skip": self.D, "key_heads": self.n_groups}

    def after_scan(self: Any, output: Tensor, mask: Tensor | None) -> Tensor:
        output, weight, epsilon = self.zero_padding(output, mask), self.norm.weight, self.norm.variance_epsilon
        return self.out_proj(rms_norm(output, weight, 0.0, epsilon, self.kernel_threads, self.n_groups))
