"""Recognises an experts module's activation by what it computes, not by its name."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kt_kernel.ops._packed import Activation

Function = Callable[[Tensor, Tensor], Tensor]

_FAR = 1e6  # beyond any clamp
_BF16_ROUNDING = 2.0**-9


def _gated_candidates(function: Function) -> list[Activation]:
    """A clamped activation is linear in `up` as far as its limit, so three points give the constants."""
    small = 0.125
    up = torch.tensor([0.0, small, _FAR], dtype=torch.float64, device="cpu")
    at_zero, near, far = function(torch.full_like(up, small), up)
    limit = float(f"{small * (far - at_zero) / (near - at_zero):.6g}")
    limit = limit if 0 < limit < _FAR / 2 else math.inf
    alpha = float(f"{torch.logit(at_zero / small) / small:.5g}")
    candidates = [Activation("silu"), Activation("gelu_tanh"), Activation("clamped_silu", limit)]
    if math.isfinite(alpha):
        candidates.append(Activation("clamped_swish", limit, alpha))
    return candidates + _saturating_candidates(function)


def _saturating_candidates(function: Function) -> list[Activation]:
    """Those whose factors level off at different heights. A clamp after the SiLU is one before it, set higher."""
    tiny = 2.0**-10
    up = torch.tensor([tiny, _FAR], dtype=torch.float64, device="cpu")
    near, far = function(torch.full_like(up, _FAR), up)
    height, up_limit = float(f"{near / tiny:.5g}"), float(f"{tiny * far / near:.5g}")
    if not (0 < height < _FAR / 2 and 0 < up_limit < _FAR / 2):
        return []
    gate_limit = height
    for _ in range(200):  # towards silu(gate_limit) = height
        gate_limit = height * (1 + math.exp(-gate_limit))
    return [
        Activation("clamped_silu", gate_limit, own_up_limit=up_limit),
        Activation("softcapped", height, own_up_limit=up_limit),
    ]


def recognise(function: Function, has_gate: bool) -> Activation | None:
    """The activation that equals `function(gate, up)` to within BF16's rounding, from tiny to huge inputs."""
    magnitudes = torch.logspace(-2, 4, 40, dtype=torch.float64, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = torch.cartesian_prod(values, values).unbind(1)
    actual = function(gate, up)
    for candidate in _gated_candidates(function) if has_gate else [Activation("relu2")]:
        expected = candidate(gate, up)
        if ((actual - expected).abs() <= _BF16_ROUNDING * expected.abs() + 1e-6 * (1 + up.abs())).all():
            return candidate
    return None
