"""Data parallel for parameters that stay on the host. DDP refuses mixed devices, so it is told to leave them alone."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from kt_kernel.distributed._ranks import host_group

_IN_FLIGHT = 4  # reductions at once: enough to hide their latency


def _average(parameters: list[nn.Parameter], group: Any) -> None:
    """In place and in a fixed order. A mean of means is the same mean, so accumulated gradients may pass twice."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    used = torch.tensor([parameter.grad is not None for parameter in trained], dtype=torch.int32, device="cpu")
    dist.all_reduce(used, group=group)
    pending = []
    for parameter, users in zip(trained, used.tolist(), strict=True):
        if not users:  # weight decay must pass over it, as in one process
            continue
        grad = parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
        pending.append(dist.all_reduce(grad.detach().div_(group.size()), group=group, async_op=True))
        if len(pending) == _IN_FLIGHT:
            pending.pop(0).wait()
    for work in pending:
        work.wait()


class GradientSync:
    """A forward hook that does DDP's work for the parameters that `select(model)` gives.

    It starts them from the first rank's values, and averages their gradients as a backward ends, unless under
    `no_sync`. With `always`, it does so among all ranks also where the model is called without DDP.
    """

    def __init__(self, model: nn.Module, select: Callable[[nn.Module], list[nn.Parameter]], always: bool) -> None:
        self._select, self._always = select, always
        self._agreed: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
        self._last_backward: int | None = None
        model.register_forward_pre_hook(self._before_forward)
        model.register_forward_hook(self._after_forward)

    def _group(self) -> tuple[Any, bool]:
        """The group, or None outside a parallel run, and whether this step's backward is to be averaged."""
        if (ddp := DistributedDataParallel._get_active_ddp_module()) is not None:
            if self._always and ddp.process_group.size() != dist.get_world_size():
                raise RuntimeError("expert_parallel spreads the experts over all ranks, so DDP must span them all too")
            return host_group(ddp.process_group), ddp.require_backward_grad_sync
        return (host_group() if self._always else None), True

    @torch.compiler.disable
    def _before_forward(self, model: nn.Module, inputs: Any) -> None:
        if (group := self._group()[0]) is None:
            return
        for parameter in self._select(model):
            if id(parameter) not in self._agreed:
                dist.broadcast(parameter.detach(), dist.get_global_rank(group, 0), group=group)
                self._agreed[id(parameter)] = parameter

    @torch.compiler.disable
    def _after_forward(self, model: nn.Module, inputs: Any, outputs: Any) -> None:
        group, averages = self._group()
        if group is None or not averages:
            return

        # The outputs tell of the outermost backward. A parameter's own hook would fire within a reentrant checkpoint's.
        def on_backward(_: Tensor) -> None:
            if (backward := torch._C._current_graph_task_id()) != self._last_backward:
                self._last_backward = backward
                torch.autograd.Variable._execution_engine.queue_callback(lambda: _average(self._select(model), group))

        roots = [output for output in tree_leaves(outputs) if isinstance(output, Tensor) and output.requires_grad]
        if not roots and torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self._select(model)):
            raise RuntimeError(
                f"the model's output, a {type(outputs).__name__}, shows no tensor that needs a gradient, so the "
                "experts' adapters could not be averaged: return tensors in a ModelOutput, tuple, list or dict"
            )
        for root in roots:
            root.register_hook(on_backward)
