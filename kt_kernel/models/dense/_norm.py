"""RMS norms. Every family has its own class, so each is recognised by what it computes."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kt_kernel.models.dense._forwards import set_forward
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.ops.dense._tokens import rms_norm


class _Form(NamedTuple):
    epsilon: str  # the attribute
    offset: float  # added to the weight
    keeps_dtype: bool  # even when the weight's is wider


def take_over(module: nn.Module, threads: Threads) -> bool:
    if not type(module).__name__.endswith("RMSNorm") or "forward" in vars(module) or next(module.children(), None):
        return False
    form = _form_of(module)
    return form is not None and set_forward(module, _forward, threads, form)


def _form_of(module: Any) -> _Form | None:
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    epsilon = next((name for name in ("variance_epsilon", "eps") if isinstance(vars(module).get(name), float)), None)
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or epsilon is None:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    ramp = torch.arange(shapes["weight"][0], dtype=torch.float32, device="cpu")
    x, weight = torch.stack([ramp.sin() * ramp / len(ramp) + 0.5, ramp.cos() * 9])[None], (ramp * 3).cos()
    trial = copy.copy(module)
    vars(trial).update({"weight": weight, epsilon: 0.25})
    found, normed = trial.forward(x), x * (x.square().mean(-1, keepdim=True) + 0.25).rsqrt()
    for offset in (0.0, 1.0):
        if torch.allclose(found, normed * (offset + weight), atol=1e-5):
            return _Form(epsilon, offset, trial.forward(x.bfloat16()).dtype == torch.bfloat16)
    return None


def _forward(module: Any, threads: Threads, form: _Form, *args: Any, **kwargs: Any) -> Tensor:
    weight, (x,) = module.weight, (*args, *kwargs.values())
    if (
        all(tensor.is_cpu and tensor.dtype in CORE_DTYPES for tensor in (x, weight))
        and (form.keeps_dtype or x.dtype == weight.dtype)
        and x.shape[-1:] == weight.shape
        and x.numel() > 0
    ):
        return rms_norm(x, weight, form.offset, getattr(module, form.epsilon), threads)
    return type(module).forward(module, *args, **kwargs)
