"""RMS norms. Every family has its own class, so each is recognised by what it computes."""

import inspect
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kt_kernel.models.dense._modules import KernelModule
from kt_kernel.models.dense._trials import agree, stand_in
from kt_kernel.ops._decoding import is_decoding, is_weight_for
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.ops.dense._tokens import MOST_DECODED_ROWS, decode_norm, rms_norm

_TRIAL_WIDTH = 12  # for a norm without a weight, which takes any


class _Form(NamedTuple):
    epsilon: str  # the attribute
    offset: float  # added to the weight
    keeps_dtype: bool  # even when the weight's is wider
    groups: int = 1  # equal parts of a row, each of which is normalised by itself
    has_weight: bool = True


def _form_of(module: nn.Module) -> _Form | None:
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    epsilon = next((name for name in ("variance_epsilon", "eps") if isinstance(vars(module).get(name), float)), None)
    shape = shapes.get("weight", (_TRIAL_WIDTH,))
    if shapes.keys() - {"weight"} or len(shape) != 1 or epsilon is None or (not shapes and list(module.buffers())):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    width, group_size = shape[0], vars(module).get("group_size")
    groups = width // group_size if shapes and isinstance(group_size, int) and width % group_size == 0 else 1
    ramp = torch.arange(width, dtype=torch.float32, device="cpu")
    x, weight = torch.stack([ramp.sin() * ramp / width + 0.5, ramp.cos() * 9])[None], (ramp * 3).cos() * bool(shapes)
    trial, parts = stand_in(module, **dict.fromkeys(shapes, weight), **{epsilon: 0.25}), x.unflatten(-1, (groups, -1))
    normed = (parts * (parts.square().mean(-1, keepdim=True) + 0.25).rsqrt()).flatten(-2)
    for offset in (0.0, 1.0):
        if agree(partial(trial.forward, x), normed * (offset + weight)):
            return _Form(epsilon, offset, trial.forward(x.bfloat16()).dtype == torch.bfloat16, groups, bool(shapes))
    return None


class RMSNorm(KernelModule):
    part = "norm"
    weight: Tensor
    kernel_form: _Form

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return type(module).__name__.endswith("RMSNorm") and not list(module.children()) and bool(_form_of(module))

    @classmethod
    def adopt(cls, module: nn.Module, threads: Threads) -> None:
        vars(module)["kernel_form"] = _form_of(module)
        super().adopt(module, threads)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        form, (x,) = self.kernel_form, (*args, *kwargs.values())
        weight = self.weight if form.has_weight else torch.zeros(x.shape[-1:], dtype=x.dtype, device="cpu")
        epsilon = getattr(self, form.epsilon)
        if form.groups == 1 and is_decoding(x, MOST_DECODED_ROWS) and is_weight_for(x, weight, 1):
            return decode_norm(x, weight, form.offset, epsilon, self.kernel_threads)
        if (
            all(tensor.is_cpu and tensor.dtype in CORE_DTYPES for tensor in (x, weight))
            and (form.keeps_dtype or x.dtype == weight.dtype)
            and x.shape[-1:] == weight.shape
            and x.numel() > 0
        ):
            return rms_norm(x, weight, form.offset, epsilon, self.kernel_threads, form.groups)
        return super().forward(*args, **kwargs)
