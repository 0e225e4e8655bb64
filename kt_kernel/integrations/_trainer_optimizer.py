"""Trainer's default optimizer for trained BF16 experts, which is the lean AdamW. Importing this installs it.

PyTorch's rounds to nearest, and at a usual rate most steps are less than half of a BF16 weight's precision.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from kt_kernel.base._patching import around
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.ops._adamw import AdamW, is_lean_state
from kt_kernel.weights._unfreezing import waiting_stacks

_keeps_stock: ContextVar[bool] = ContextVar("keeps_stock", default=False)


def _trains_bf16(experts: Any) -> bool:
    return any(one.requires_grad and one.dtype == torch.bfloat16 for one in experts.parameters(recurse=False))


@around(Trainer, "get_optimizer_cls_and_kwargs")
def _choose(stock: Callable[..., Any], args: Any, model: Any = None, *rest: Any, **kwargs: Any) -> Any:
    kind, settings = stock(args, model, *rest, **kwargs)
    if model is None or args.optim != TrainingArguments.optim or args.optim_args or _keeps_stock.get():
        return kind, settings
    if (experts := next(filter(_trains_bf16, offloaded_modules(model).values()), None)) is None:
        return kind, settings
    kept = {name: settings[name] for name in ("lr", "betas", "eps")}
    return AdamW, kept | {"seed": args.seed, "threads": experts.options.threads}


@contextmanager
def as_the_run_began(model: Any, checkpoint: str | None) -> Iterator[None]:
    """A run resumes with the optimizer whose state it saved. If that state has no experts, they were frozen."""
    state = None
    if checkpoint and (file := Path(checkpoint, "optimizer.pt")).is_file():
        waiting = waiting_stacks(model.parameters())
        if waiting or any(map(_trains_bf16, offloaded_modules(model).values())):
            state = torch.load(file, map_location="meta", weights_only=True, mmap=True)
            saved = sum(len(group["params"]) for group in state["param_groups"])
            if saved == sum(one.requires_grad for one in model.parameters()) - len(waiting):
                for stack in waiting:
                    stack.requires_grad = False
    token = _keeps_stock.set(state is not None and not is_lean_state(state))
    try:
        yield
    finally:
        _keeps_stock.reset(token)
