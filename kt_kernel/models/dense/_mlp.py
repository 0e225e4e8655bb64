"""Dense MLPs and shared experts whose activation is SwiGLU. Their linear layers are called as usual."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from kt_kernel.models._activations import recognise
from kt_kernel.models.dense._hooks import has_hooks
from kt_kernel.models.dense._masks import LEAST_QUERIES
from kt_kernel.models.dense._modules import KernelModule
from kt_kernel.models.dense._recurrent import parts_of
from kt_kernel.models.dense._trials import stand_in
from kt_kernel.ops._recipes import recomputing
from kt_kernel.ops.dense._swiglu import swiglu
from kt_kernel.ops.dense._threads import Threads


def _limit_of(module: Any) -> float | None:
    """Where it clamps, which may be infinity. None unless it computes `down_proj(swiglu(gate_proj(x), up_proj(x)))`."""
    if parts_of(module) != {"gate_proj", "up_proj", "down_proj", "act_fn"} or parts_of(module.act_fn):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    parts = {"gate_proj": lambda x: x[0] - 1, "up_proj": lambda x: x[1] - 1, "down_proj": lambda hidden: hidden + 1}
    trial = stand_in(module, **parts, training=True)
    try:
        with torch.random.fork_rng([]):
            found = recognise(lambda gate, up: trial.forward(torch.stack([gate, up]) + 1) - 1, has_gate=True)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # It wants more of its parts than a call.
        return None
    if found is None or found.kind not in ("silu", "clamped_silu") or found.up_limit != found.limit:
        return None
    return found.limit if found.kind == "clamped_silu" else math.inf


class MLP(KernelModule):
    part = "activation"
    kernel_limit: float
    kernel_act_class: type

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return type(module).__name__.endswith("MLP") and _limit_of(module) is not None

    @classmethod
    def adopt(cls, module: Any, threads: Threads) -> None:
        vars(module).update(kernel_limit=_limit_of(module), kernel_act_class=type(module.act_fn))
        super().adopt(module, threads)

    def _covers(self: Any, x: Tensor) -> bool:
        """For the few tokens of a step of generation, the kernel would gain nothing."""
        if torch.compiler.is_compiling() or not x.is_cpu or x.shape[:-1].numel() < LEAST_QUERIES:
            return False
        return x.dtype == torch.bfloat16 and type(self.act_fn) is self.kernel_act_class and not has_hooks(self.act_fn)

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = *args, *kwargs.values()
        if not self._covers(x):
            return self.stock_class.forward(self, *args, **kwargs)
        gate, up = self.gate_proj(x), self.up_proj(x)
        with recomputing():
            return self.down_proj(swiglu(gate.bfloat16(), up.bfloat16(), self.kernel_limit, self.kernel_threads))
