"""`train_experts` and `choose_experts`: which experts' own weights are trained."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kt_kernel.base._ranks import host_group, is_initialised
from kt_kernel.checkpoint._experts import StoredExperts
from kt_kernel.models._experts import CHOSEN, PackedLinearExperts, offloaded_modules
from kt_kernel.ops._memory import require_memory
from kt_kernel.weights._stacks import Stacks
from kt_kernel.weights._unfreezing import waiting_stacks

Model = TypeVar("Model", bound=nn.Module)
Layer = int | str
Batch = Tensor | Mapping[str, Any]  # input ids, or the model's keywords
Choice = Mapping[Layer, Iterable[int] | None] | Iterable[Layer] | None

# By id, the parameters in whose place other ranks have other experts.
own_parameters: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def base_modules(model: nn.Module) -> dict[str, PackedLinearExperts]:
    """By their names in the stock model, with or without PEFT around it."""
    base = getattr(model, "get_base_model", lambda: model)()
    if not (modules := offloaded_modules(base)):
        raise ValueError("this model has no offloaded experts: use kt_kernel.from_pretrained or offload_experts first")
    return modules


def layer_number(name: str) -> int | None:
    return next((int(part) for part in name.split(".") if part.isdigit()), None)


def resolve_choice(counts: Mapping[str, int], choice: Choice) -> dict[str, list[int]]:
    """The ascending ids for each chosen module, of modules with these numbers of experts."""
    if isinstance(choice, str | Integral):
        raise TypeError(f"experts must be a list of layers, or a dict from layers to expert ids, not {choice!r}")
    asked: Any = choice if isinstance(choice, Mapping) else dict.fromkeys(counts if choice is None else choice)
    chosen: dict[str, set[int]] = {}
    for layer, ids in asked.items():
        if not (names := [name for name in counts if layer in (name, layer_number(name))]):
            first, *_, last = *counts, [*counts][-1]
            raise ValueError(f"layer {layer!r} has no routed experts: they are in {first} to {last}")
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        for name in names:
            for expert in range(counts[name]) if ids is None else ids:
                if isinstance(expert, bool) or not isinstance(expert, Integral) or not 0 <= int(expert) < counts[name]:
                    raise ValueError(f"{name} has experts 0 to {counts[name] - 1}, and no expert {expert!r}")
                chosen.setdefault(name, set()).add(int(expert))
    if not chosen:
        raise ValueError("no expert is chosen")
    return {name: sorted(ids) for name, ids in chosen.items()}


def _stored(experts: PackedLinearExperts, own: list[int]) -> StoredExperts:
    return (experts.stored or StoredExperts(())).only({expert - experts.own.start for expert in own})


def _refuse_obstacles(name: str, experts: PackedLinearExperts, own: list[int], dtype: torch.dtype) -> None:
    """For every layer before the first is changed, so that a refusal leaves the model as it was."""
    stacks = experts.stacks
    if stacks.trained is not None:
        if (present := [stacks.own[slot] for slot in stacks.trained.slots]) != own:
            raise ValueError(f"{name} has the trained experts {present} already: load the model again to choose others")
        return
    stacks.require_trainable(dtype, from_packed=False)
    if not stacks.packed.weight_format.quantised:
        return
    if experts.stored is None or any(matrix.quantised for matrix in experts.stored.matrices):
        raise ValueError(
            f"the experts of {name} are {stacks.packed.weight_format.name}, and quantised weights cannot be trained. "
            'They come from no unquantised checkpoint: load one, or load this one with weights="bf16"'
        )
    for tensor in _stored(experts, own).tensors:
        tensor.require_unchanged(strictly=True)


def train_experts(model: Model, experts: Choice = None, *, dtype: torch.dtype = torch.bfloat16) -> Model:
    """Gives routed experts ordinary host parameters of `dtype` that require a gradient, and returns the model.

    `experts` is a list of layers, or a dict from layers to expert ids; by default all. A layer is its number, or its
    experts module's name. The packed experts that are left are frozen, and all other parameters stay as they are.
    """
    modules = base_modules(model)
    asked = resolve_choice({name: module.num_experts for name, module in modules.items()}, experts)
    layers: dict[Stacks, tuple[PackedLinearExperts, list[int]]] = {}  # tied modules share theirs
    for name, ids in asked.items():
        module = modules[name]
        own = [expert for expert in ids if expert in module.own]
        _refuse_obstacles(name, module, own, dtype)
        if layers.setdefault(module.stacks, (module, own))[1] != own:
            raise ValueError(f"{name} shares its weights with another layer, for which other experts are chosen")
    needed = sum(stacks.growth(len(own), dtype) for stacks, (_, own) in layers.items())
    require_memory(needed, f"holding the chosen experts in {dtype}")

    for stacks, (module, own) in layers.items():
        is_new, is_whole = stacks.trained is None, len(own) == module.num_experts
        if is_new:
            # Experts that were quantised as they loaded are read again, at the checkpoint's precision.
            fill: Any = _stored(module, own).fill  # Trained experts take plain weights as packed ones do.
            stacks.unfreeze(own, dtype, fill if stacks.packed.weight_format.quantised else None)
        assert stacks.trained is not None
        tensors = stacks.trained.stacks
        for name in tensors:
            if is_whole:
                getattr(module, name).requires_grad_()
                continue
            tensors[name] = nn.Parameter(tensors[name]) if is_new else tensors[name].requires_grad_()
            if len(module.own) < module.num_experts:
                own_parameters[id(tensors[name])] = tensors[name]
        for sharer in modules.values():
            if is_new and not is_whole and sharer.stacks is stacks:
                sharer.add_chosen_parameters()
    for stack in waiting_stacks(model.parameters()):
        stack.requires_grad = False
    return model


def train_spread_experts(model: nn.Module) -> None:
    """Under expert parallel, gives this rank's share of the stacks that require a gradient parameters of their own."""
    spread = {name: one for name, one in offloaded_modules(model).items() if len(one.own) < one.num_experts}
    waiting = {
        (name, key): stack
        for name, module in spread.items()
        for key, stack in module.named_parameters(recurse=False)
        if waiting_stacks([stack])
    }
    if layers := list(dict.fromkeys(name for name, _ in waiting)):
        train_experts(model, layers, dtype=next(iter(waiting.values())).dtype)
        for name in layers:
            for key in spread[name].layout.shapes:
                getattr(spread[name], CHOSEN + key).requires_grad_((name, key) in waiting)


def _measure_use(model: nn.Module, batches: Iterable[Batch], by: str) -> dict[str, Tensor]:
    modules, mask, thread = base_modules(model), None, threading.get_ident()
    use = {name: torch.zeros(module.num_experts + 2, dtype=torch.float64) for name, module in modules.items()}

    def count(name: str, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if threading.get_ident() != thread:  # another's call of the same model
            return
        given = dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=False)) | kwargs
        ids, weights = (given[key].flatten(0, -2).cpu() for key in ("top_k_index", "top_k_weights"))
        if mask is not None and len(mask) == len(ids):
            ids, weights = ids[mask], weights[mask]
        scores = weights.double() if by == "gate" else torch.ones(ids.shape, dtype=torch.float64)
        use[name].index_add_(0, ids.flatten() + 1, scores.flatten())  # both ends mean "not here"

    with ExitStack() as afterwards:
        for name, each in modules.items():
            afterwards.enter_context(each.register_forward_pre_hook(partial(count, name), with_kwargs=True))
        for module in model.modules():
            afterwards.callback(setattr, module, "training", module.training)
        model.eval()
        for batch in batches:
            inputs = {"input_ids": batch} if isinstance(batch, Tensor) else dict(batch)
            mask = None if (padding := inputs.get("attention_mask")) is None else padding.flatten().bool().cpu()
            with torch.no_grad():
                model(**inputs)
    for totals in use.values() if is_initialised() else ():
        dist.all_reduce(totals, group=host_group())
    return {name: totals[1:-1] for name, totals in use.items()}


def choose_experts(
    model: nn.Module, batches: Iterable[Batch], share: float = 0.2, by: Literal["tokens", "gate"] = "tokens"
) -> dict[str, list[int]]:
    """For each layer, the fewest experts that together get `share` of its use on `batches`, the busiest first.

    Use is counted in routed tokens, or in routing weights. A batch is the model's keyword arguments, or its input ids.
    Under `torch.distributed` every rank must call it, and all get the choice for all their batches.
    """
    if not 0 < share <= 1:
        raise ValueError(f"share must be above 0 and at most 1, not {share}")
    if by not in ("tokens", "gate"):
        raise ValueError(f"by must be 'tokens' or 'gate', not {by!r}")
    chosen = {}
    for name, use in _measure_use(model, batches, by).items():
        if use.any():  # text does not reach a vision tower's experts
            use, order = use.sort(descending=True, stable=True)
            reached = use.cumsum(0)
            chosen[name] = order[: int((reached < share * reached[-1]).sum()) + 1].tolist()
    if not chosen:
        raise ValueError("no token reached an expert: batches is empty")
    return chosen
