"""The lean AdamW. docs/training.md describes its arithmetic."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from kt_kernel import _core
from kt_kernel.ops._in_backward import NO_ACCUMULATION, Spent, set_updater
from kt_kernel.ops._memory import in_memory_order, lasting_zeros, require_memory
from kt_kernel.ops._tensors import CORE_DTYPES, share
from kt_kernel.ops.dense._threads import Threads, runtime_of

MOMENT_BYTES = 2 + 2 / _core.MOMENT_BLOCK  # for each parameter

_FORMAT, _VERSION = "kt_moe_adamw", 1


def _as_matrix(values: Tensor) -> Tensor:
    """A stack keeps its rows, so that the layer can update some of them. Blocks do not cross rows."""
    return values.reshape(-1, values.shape[-1]) if values.dim() == 3 else values.reshape(1, -1)


def _check(group: dict[str, Any]) -> None:
    beta1, beta2 = group["betas"]
    limits = {"lr": math.inf, "eps": math.inf, "weight_decay": math.inf, "betas[0]": 1, "betas[1]": 1}
    for name, limit in limits.items():
        if not 0 <= (value := (group | {"betas[0]": beta1, "betas[1]": beta2})[name]) < limit:
            raise ValueError(f"{name} must be at least 0 and below {limit}, not {value}")
    if not group["eps"] > 0:
        raise ValueError("eps must be above 0: an idle expert's moments are zero")
    if not isinstance(group["seed"], Integral) or not 0 <= int(group["seed"]) < 2**32:
        raise ValueError(f"seed must be a whole number from 0 to 2^32 - 1, not {group['seed']!r}")


def is_lean_state(state_dict: dict[str, Any]) -> bool:
    return _FORMAT in state_dict


def _require_one_process() -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError("in_backward=True would update before the ranks have averaged their gradients: leave it off")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with 8-bit moments, in one pass on the CPU. BF16 weights are rounded at random, by `seed`.

    With `in_backward`, each parameter, and each expert, is updated as soon as its gradient is known, which is then
    dropped. `step` must still follow each backward. `threads` defaults to every core that the process may use.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        seed: int = 0,
        in_backward: bool = False,
        threads: int | None = None,
    ) -> None:
        if in_backward:
            _require_one_process()
        self._in_backward, self._threads = in_backward, Threads(threads or 0)
        self._places: dict[Tensor, tuple[int, int]] = {}  # the group's number, and the parameter's among all
        self._updated: set[Tensor] = set()  # since the last step
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "seed": seed})
        trained = [parameter for parameter in self._places if parameter.requires_grad]
        count = sum(parameter.numel() for parameter in trained)
        gradients = 0 if in_backward else sum(one.nbytes for one in trained if one.is_cpu and one.grad is None)
        what = f"training {count:,} parameters, for their moments{'' if in_backward else ' and gradients'},"
        require_memory(int(count * MOMENT_BYTES) + gradients, what)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check(self.defaults | param_group)
        super().add_param_group(param_group)
        self._place(len(self.param_groups) - 1)

    def _place(self, group: int) -> None:
        for parameter in self.param_groups[group]["params"]:
            self._places.setdefault(parameter, (group, len(self._places)))
            set_updater(parameter, self if self._in_backward else None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_in_backward": self._in_backward, "_threads": self._threads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_in_backward" in state:  # a copy; `load_state_dict` comes here too
            self._places, self._updated = {}, set()
            for group in range(len(self.param_groups)):
                self._place(group)

    def begin_update(self, parameter: Tensor, on_host: Tensor | None = None) -> _core.AdamWStep:
        """The core's next step of `parameter`, or of a dense copy of it."""
        if self._in_backward:
            _require_one_process()
            if parameter in self._updated:
                raise RuntimeError(NO_ACCUMULATION)
        if parameter.dtype not in CORE_DTYPES:
            raise TypeError(f"kt_kernel.AdamW takes bfloat16 and float32 parameters, not {parameter.dtype}")
        weights = _as_matrix(in_memory_order(parameter) if on_host is None else on_host)
        if not (state := self.state[parameter]):
            rows, columns = weights.shape
            state["codes"] = lasting_zeros((rows, 2 * columns), torch.uint8)
            state["exponents"] = lasting_zeros((rows, 2 * -(-columns // _core.MOMENT_BLOCK)), torch.uint8)
            state["step"] = 0
        place, number = self._places[parameter]
        group = self.param_groups[place]
        settings = map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
        fields = *settings, state["step"] + 1, int(group["seed"]) << 32 | number
        step = _core.AdamWStep(share(weights), share(state["codes"]), share(state["exponents"]), fields)
        state["step"] += 1
        self._updated.add(parameter)
        torch.autograd.graph.increment_version(parameter)
        return step

    def update(self, parameter: Tensor) -> None:
        """From its `grad`. A parameter on another device makes the trip to the host, where its moments are."""
        if (gradient := parameter.grad) is None or parameter.numel() == 0:
            return
        if gradient.is_sparse:
            raise TypeError("kt_kernel.AdamW does not take sparse gradients")
        weights = in_memory_order(parameter)
        on_host = weights.cpu().contiguous()
        gradients = _as_matrix(in_memory_order(gradient, parameter).to("cpu", parameter.dtype).contiguous())
        self.begin_update(parameter, on_host).run(runtime_of(self._threads.key), share(gradients))
        if on_host is not weights:
            weights.copy_(on_host)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if isinstance(parameter.grad, Spent):
                    parameter.grad = None
                self.update(parameter)
        self._updated.clear()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {_FORMAT: _VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The moments go around PyTorch's loader, which would turn their bytes into floats."""
        if (version := state_dict.get(_FORMAT)) != _VERSION:
            found = "is another optimizer's" if version is None else f"has version {version}"
            raise ValueError(f"this state {found}, and kt_kernel.AdamW reads only version {_VERSION} of its own")
        super().load_state_dict(state_dict | {"state": {}})
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        for number, parameter in zip(numbers, parameters, strict=True):
            if saved := state_dict["state"].get(number):
                self.state[parameter] = saved | {name: saved[name].cpu() for name in ("codes", "exponents")}
