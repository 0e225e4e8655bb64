"""Hyper-connections, with which a token has several residual streams.

A module before each block reads the block's input from the streams. The decoder layer's own code writes the block's
output back to them, so that step is recognised in the ops that the layer calls.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kt_kernel import _core
from kt_kernel.models.dense._linear import project_together
from kt_kernel.models.dense._masks import LEAST_QUERIES
from kt_kernel.models.dense._modules import KernelModule
from kt_kernel.models.dense._trials import agree, stand_in, trial_values
from kt_kernel.ops._recipes import recomputing
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._linear import Layer, linear
from kt_kernel.ops.dense._streams import Mixed, add_streams, deferred_mix, gated_mean, mix_streams, sinkhorn
from kt_kernel.ops.dense._threads import Threads

Results = Tensor | tuple[Tensor, ...]
_BF16_TOLERANCE = 0.02


def _is_bf16(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_cpu and tensor.dtype == torch.bfloat16


def _takes_streams(streams: object) -> bool:
    """For the few tokens of a step of generation, the kernels would gain nothing."""
    return isinstance(streams, Tensor) and _is_bf16(streams) and streams.shape[:2].numel() >= LEAST_QUERIES


class _Names(NamedTuple):
    """Of the attributes of a module that weighs whole streams."""

    weight: str
    bias: str
    scales: str
    epsilon: str


_BLOCK = _Names("fn", "base", "scale", "hc_eps")
_HEAD = _Names("hc_fn", "hc_base", "hc_scale", "eps")  # after the last layer, it only reads


def _weigh(module: Any, streams: Tensor, threads: Threads) -> Results:
    """Gives the weights of the block's output in each stream, those of the streams in each other, and the input."""
    names, count = _names_of(module), streams.shape[2]
    weight, bias, scales, epsilon = (getattr(module, name) for name in names)
    layer = Layer(weight, None, None, None, None, 1.0, 0.0, torch.bfloat16, threads.key)
    sizes = [count, count, count * count][: len(scales)]
    logits = linear(module.input_norm(streams.flatten(2)), layer).float().split(sizes, -1)
    reading, *others = (part * scale + b for part, scale, b in zip(logits, scales, bias.split(sizes), strict=True))
    read = mix_streams((reading.sigmoid() + epsilon)[..., None, :], streams, threads).squeeze(2)
    if names is _HEAD:
        return read
    mixing = others[1].unflatten(-1, (count, count)).softmax(-1) + epsilon
    return 2 * others[0].sigmoid(), sinkhorn(mixing, _sinkhorn_steps(module), epsilon, threads), read


def _names_of(module: nn.Module) -> _Names:
    return _BLOCK if hasattr(module, _BLOCK.weight) else _HEAD


def _sinkhorn_steps(module: object) -> int:
    return max(2 * getattr(module, "hc_sinkhorn_iters", 1) - 1, 1)


def _gate(module: Any, streams: Tensor, threads: Threads) -> Results:
    """Gives the block's input, the streams, and the weights of the block's output in each of them."""
    count, normed = module.hc_count, module.hc_norm(streams)
    down, inject = module.input_mix_weight_down, module.block_inject_weight
    low, writing = (down(normed), None) if inject is None else project_together(down, inject, normed)
    gates = module.input_mix_weight_up(F.silu(low / count))
    read = gated_mean(normed.bfloat16(), gates.bfloat16(), count, threads)
    return read if writing is None else (read, streams, 2 * (writing / count).sigmoid())


def _computes(trial: nn.Module, ours: Callable[[Any, Tensor, Threads], Results], streams: Tensor) -> bool:
    try:
        results = ours(trial, streams.bfloat16(), Threads(1))
    except (RuntimeError, ValueError):  # A part has the usual name, and gives another shape.
        return False
    return agree(partial(trial.forward, streams), results, _BF16_TOLERANCE)


class HyperConnection(KernelModule):
    part = "hyper-connection"


class WeightedStreams(HyperConnection):
    """DeepSeek-V4's kind, which has a weight for each stream."""

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        names = _names_of(module)
        if not all(hasattr(module, name) for name in (*names, "hc_mult", "input_norm")):
            return False
        if getattr(module, "hc_mult", 0) > _core.MAX_STREAMS or _sinkhorn_steps(module) > _core.MAX_SINKHORN_STEPS:
            return False
        rows, parts = (15, 3) if names is _BLOCK else (3, 1)
        values = trial_values(rows, 12) / 2, trial_values(rows), 1 + trial_values(parts), 0.25
        trial = stand_in(module, **dict(zip(names, values, strict=True)), hc_mult=3)
        return _computes(trial, _weigh, trial_values(1, 5, 3, 4))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Results:
        (streams,), weight = (*args, *kwargs.values()), getattr(self, _names_of(self).weight)
        if _takes_streams(streams) and weight.is_cpu and weight.dtype in CORE_DTYPES:
            return _weigh(self, streams, self.kernel_threads)
        return super().forward(*args, **kwargs)


class GatedStreams(HyperConnection):
    """Qwen4's kind, which has a gate for each value of each stream. Its norm and linear layers are called as usual."""

    hc_count: int
    hidden_size: int

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        shapes = {"hc_norm": (12, 12), "input_mix_weight_down": (5, 12), "input_mix_weight_up": (12, 5)}
        if not all(hasattr(module, name) for name in (*shapes, "block_inject_weight", "hc_count", "hidden_size")):
            return False
        shapes |= {} if module.block_inject_weight is None else {"block_inject_weight": (3, 12)}
        layers = {name: partial(_trial_layer, trial_values(*shape)) for name, shape in shapes.items()}
        trial = stand_in(module, **layers, hc_count=3, hidden_size=4)
        return vars(module)["hc_count"] <= _core.MAX_STREAMS and _computes(trial, _gate, trial_values(1, 5, 12))

    def forward(self, hyper_input: Tensor) -> Results:
        if _takes_streams(hyper_input) and hyper_input.shape[-1] == self.hc_count * self.hidden_size:
            with nullcontext() if torch.compiler.is_compiling() else recomputing():  # The last is in no layer.
                return _gate(self, hyper_input, self.kernel_threads)
        return super().forward(hyper_input)


def _trial_layer(weight: Tensor, x: Tensor) -> Tensor:
    return (x.float()[..., None, :] * weight).sum(-1)


class _WritingStreams(TorchFunctionMode):
    """Defers each token's products of a small matrix with its streams, outer products too, and runs their sums."""

    def __init__(self, threads: Threads) -> None:
        super().__init__()
        self.threads = threads

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func is Tensor.flatten and _is_unread(args[0]) and args[1:] == (-2,) and not kwargs:
            return deferred_mix(args[0].weights, args[0].streams, self.threads, is_flat=True)
        if func in (torch.matmul, Tensor.mul, Tensor.add) and not kwargs and all(map(_is_bf16, args)):
            for first, second in (args,) if func is torch.matmul else (args, args[::-1]):
                if func is Tensor.add:
                    if _is_unread(first) and first.shape == second.shape:
                        return add_streams(first, second, self.threads)
                elif _are_mixed(first, second) and (func is torch.matmul or second.shape[2] == 1):
                    return deferred_mix(first, second, self.threads)
        return func(*args, **kwargs or {})


def _is_unread(tensor: object) -> bool:
    return isinstance(tensor, Mixed) and tensor.is_unread_product


def writing_streams(layer: KernelModule, args: Sequence[object]) -> AbstractContextManager[object]:
    """For the call of a decoder layer. Its streams are large, so backward computes again what it cheaply can."""
    contexts = ExitStack()
    streams = args[0] if args and isinstance(args[0], Tensor) and _takes_streams(args[0]) else None
    if streams is not None and any(isinstance(one, HyperConnection) for one in layer.children()):
        contexts.enter_context(recomputing())
        contexts.enter_context(_WritingStreams(layer.kernel_threads))
    return contexts


def _are_mixed(weights: Tensor, streams: Tensor) -> bool:
    if weights.dim() != 4 or streams.dim() != 4 or streams.shape[:3] != (*weights.shape[:2], weights.shape[3]):
        return False
    return weights.numel() > 0 and max(weights.shape[2:]) <= _core.MAX_STREAMS < streams.shape[3]
