"""Divides a training step's time among the parts of a model, whether they run on our kernels or stock."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

from kt_kernel.models._experts import PackedLinearExperts
from kt_kernel.ops._memory import tensors_in

PARTS = "experts", "dense linear", "attention", "delta rule", "head and loss", "optimizer", "the rest"


def _parts(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Those that begin a part. A layer's projections count as dense linear, not as the layer."""
    inner = module.get_base_layer() if isinstance(module, LoraLayer) else module
    if isinstance(inner, PackedLinearExperts | nn.Linear):
        yield module, "dense linear" if isinstance(inner, nn.Linear) else "experts"
        return
    if hasattr(module, "conv1d"):  # Mamba-2 runs on the delta rule's scan, so every recurrent layer counts as one.
        yield module, "delta rule"
    elif type(module).__name__.endswith("Attention"):
        yield module, "attention"
    for child in module.children():
        yield from _parts(child)


class Stopwatch:
    """One part is running at any time. A node of the graph runs in backward as the part that made it."""

    def __init__(self, backbone: nn.Module) -> None:
        self.reset()
        self._stack = ["the rest"]
        for module, part in [(backbone, "the rest"), *_parts(backbone)]:
            module.register_forward_pre_hook(partial(self._enter, part), with_kwargs=True)
            module.register_forward_hook(self._leave)

    def reset(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self._running, self._since = "the rest", time.perf_counter()

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        self._enter(part)
        yield
        self._leave()

    def claim(self, values: object) -> None:
        """Gives the running part the nodes behind `values` that have none yet."""
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors_in(values)]
        while nodes:
            if (node := nodes.pop()) is not None and "part" not in node.metadata:
                node.metadata["part"] = self._running
                node.register_prehook(partial(self._switch, self._running))
                nodes += (earlier for earlier, _ in node.next_functions)

    def _switch(self, part: str, *_: object) -> None:
        now = time.perf_counter()
        self.seconds[self._running] += now - self._since
        self._running, self._since = part, now

    def _enter(self, part: str, *inputs: object) -> None:
        self.claim(inputs)
        self._stack.append(part)
        self._switch(part)

    def _leave(self, *inputs_and_output: object) -> None:
        self.claim(inputs_and_output)
        self._stack.pop()
        self._switch(self._stack[-1])
