"""The module that takes the place of a transformers experts module."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kt_kernel.backends._exchange import ExchangingPools
from kt_kernel.backends._layer import NO_TRAINED_RESIDENTS, HybridLayer
from kt_kernel.backends._pools import Pools
from kt_kernel.base._private import HostModule, post_expert_norm
from kt_kernel.checkpoint._experts import StoredExperts
from kt_kernel.models._options import Options
from kt_kernel.models._origins import Origin, origin_of_module
from kt_kernel.models._positions import selection_for
from kt_kernel.ops._adapters import Adapters, Lora, summed
from kt_kernel.ops._decoding import is_decoding, one_op
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._recomputation import Recomputation
from kt_kernel.ops._step import Rule, decode
from kt_kernel.weights._cache import Shelf
from kt_kernel.weights._packed_cache import PackedFile, map_or_pack
from kt_kernel.weights._stacks import Stacks, StackSource, store_stack
from kt_kernel.weights._tensor import FrozenWeight, frozen_parameter
from kt_kernel.weights._unfreezing import unfreeze_if_trainable

CHOSEN = "trained_"


@dataclass(frozen=True)
class Tuning:
    """What the PEFT wrappers above the module add to one call."""

    adapters: Adapters | None = None
    dropout: float = 0.0
    rule: Rule = "exact"

    def plus(self, layout: Layout, slot: str, lora: Lora) -> "Tuning":
        """`slot` is a field of `Adapters`."""
        adapters = replace(self.adapters or Adapters(), interleaved=layout.interleaved, **{slot: lora})
        return replace(self, adapters=adapters)


class PackedLinearExperts(HostModule):
    """It has the stock module's parameters, as `FrozenWeight`s until they are trained. If only some experts are, they
    have parameters of their own, named with CHOSEN before the stack's name, which a `state_dict` shows in the stacks.

    Training frameworks find their "all" targets by "Linear" in a class's name, so that word brings the experts in.
    """

    layer: HybridLayer
    stacks: Stacks
    stored: StoredExperts | None = None  # where a checkpoint has the weights

    def __init__(self, stock: Any, layout: Layout, options: Options) -> None:
        super().__init__()
        self.layout = layout
        self.options = options
        self.num_experts = layout.num_experts
        self.own = options.own_experts(layout)
        self.training = stock.training
        self.recomputation = Recomputation()
        # Until there are weights. transformers may initialise these as it loads a model, and looks for them in no file.
        vars(self).update({name: stock.down_proj.new_empty(0, 0, 0) for name in layout.shapes})
        self._requires_grad = {name: getattr(stock, name).requires_grad for name in layout.shapes}
        self.normalise_outputs = None
        if getattr(stock, "has_post_expert_norm", False):
            self.normalise_outputs = post_expert_norm(stock)
            for name, child in stock.named_children():
                self.add_module(name, child)

    @property
    def packed(self) -> PackedExperts:
        """Slot 0 holds the first of `own`."""
        return self.stacks.packed

    @one_op
    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, tuning: Tuning | None = None
    ) -> Tensor:
        if hasattr(self, "parametrizations"):
            raise RuntimeError("the kernels would ignore a parametrization of packed experts: adapt them with LoRA")
        if self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            unfreeze_if_trainable(self.parameters(recurse=False))
        tuning = tuning or Tuning()
        for name, loras in self.stacks.merged.items():
            if loras:
                tuning = tuning.plus(self.layout, name.removesuffix("_proj"), summed(loras))
        inputs, weighted_sum = (hidden_states, top_k_index, top_k_weights), partial(self._weighted_sum, tuning)
        selection = selection_for(self, hidden_states.shape[:-1]) if hidden_states.dim() == 2 else None
        return weighted_sum(*inputs) if selection is None else selection.apply(weighted_sum, *inputs)

    def _weighted_sum(
        self, tuning: Tuning, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if not self.layout.scales_input and self.normalise_outputs is None:
            return self._compute(hidden_states, top_k_index, top_k_weights, tuning)
        # The routing weight does not multiply the expert's own output, so each (token, slot) becomes a token.
        weights = top_k_weights.unsqueeze(-1)
        rows = hidden_states.unsqueeze(1).expand(-1, top_k_index.shape[1], -1)
        if self.layout.scales_input:
            rows = rows * weights
        ids = top_k_index.reshape(-1, 1)
        outputs = self._compute(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32), tuning)
        if self.normalise_outputs is None:
            return outputs.view(rows.shape).sum(1).to(hidden_states.dtype)
        outputs = self.normalise_outputs(self, outputs, ids.flatten().clamp(0, self.num_experts - 1))
        return (outputs.view(rows.shape) * weights).sum(1).to(hidden_states.dtype)

    def _compute(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, tuning: Tuning) -> Tensor:
        """Every expert computation passes through here."""
        is_plain_step = is_decoding(x) and not (tuning.dropout or self.stacks.trained)
        if is_plain_step and self.layer.can_decode(x, expert_ids, routing_weights):
            return decode(self.packed.handle, x, expert_ids, routing_weights, tuning.adapters)
        options = tuning.adapters, tuning.rule, tuning.dropout, self.stacks.trained, self.recomputation
        return self.layer(x, expert_ids, routing_weights, *options)

    def load(self, stored: StoredExperts, origin: Callable[[], Origin], device: torch.device, shelf: Shelf) -> None:
        """The weights join the cache, which reads them. A packed file is mapped instead, if the whole model fits."""
        self.stored, layout = stored, self.layout
        kind = layout.num_experts, layout.hidden_size, layout.intermediate_size
        if (folder := self.options.cache_folder) is None:
            shelf.add_packed(kind, packed := self.options.allocate(layout), stored.pieces)
        else:
            packed, key = self._through_packed_cache(folder, stored.fill, origin())
            if not self.options.maps_packed_files:
                shelf.add_packed(kind, packed, PackedFile(folder, key, packed).pieces)
        self._use(packed, device)

    def _through_packed_cache(
        self, folder: Path, fill: Callable[[PackedExperts], object], origin: Origin
    ) -> tuple[PackedExperts, object]:
        """With the file's key. `fill` stores this process's experts, and is not called if the file has them."""
        key, allocate = self.options.cache_name(origin, self.layout), partial(self.options.allocate, self.layout)
        return map_or_pack(folder, key, origin.source, allocate, fill, origin.model), key

    def _use(self, packed: PackedExperts, device: torch.device) -> None:
        options = self.options
        pools = ExchangingPools(packed, self.num_experts) if options.spreads_experts else Pools(packed)
        self.layer = HybridLayer(pools, self.own[: options.resident_count])
        self.stacks = Stacks(self.layout, packed, self.own)
        self.stacks.obstacle = NO_TRAINED_RESIDENTS if options.gpu_experts else None
        for name, requires_grad in self._requires_grad.items():
            dtype = vars(self).pop(name).dtype
            setattr(self, name, frozen_parameter(StackSource(self.stacks, name), dtype, device, requires_grad))

    def pack(self, stock: Any) -> None:
        """Takes the weights of the module that this one replaces."""

        def fill(packed: PackedExperts) -> None:
            for name in self.layout.shapes:
                store_stack(packed, self.layout, self.own, name, getattr(stock, name).__getitem__)

        if (folder := self.options.cache_folder) is None:
            fill(packed := self.options.allocate(self.layout))
        else:
            packed, _ = self._through_packed_cache(folder, fill, origin_of_module(stock, self.layout))
        self._use(packed, stock.down_proj.device)

    def tie_to(self, other: "PackedLinearExperts") -> None:
        self.layer, self.stacks = other.layer, other.stacks
        for name in self.layout.shapes:
            setattr(self, name, getattr(other, name))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assigning to a stack, as `load_state_dict(assign=True)` does, packs the values for the kernels."""
        if (present := dict(self.named_parameters(recurse=False)).get(name)) is None or param is None:
            super().register_parameter(name, param)
        else:
            present.data = param

    def add_chosen_parameters(self) -> None:
        assert self.stacks.trained is not None
        for name, stack in self.stacks.trained.stacks.items():
            setattr(self, CHOSEN + name, stack)
        self.register_state_dict_post_hook(_leave_out_chosen)
        self.register_load_state_dict_pre_hook(_put_back_chosen)

    def extra_repr(self) -> str:
        layout = self.layout
        return (
            f"experts={layout.num_experts}, hidden={layout.hidden_size}, intermediate={layout.intermediate_size}, "
            f"activation={layout.activation.kind}"
        )


def _leave_out_chosen(experts: PackedLinearExperts, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name in experts.layout.shapes:
        del state_dict[prefix + CHOSEN + name]


def _put_back_chosen(experts: PackedLinearExperts, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """As they are: the stacks bring their new values."""
    for name in experts.layout.shapes:
        state_dict[prefix + CHOSEN + name] = getattr(experts, CHOSEN + name)


def on_host(stack: Tensor) -> Tensor:
    """The plain values of a stack, packed or not."""
    return stack.unpack("cpu") if isinstance(stack, FrozenWeight) else stack.detach()


def offloaded_modules(model: nn.Module) -> dict[str, PackedLinearExperts]:
    """By their names in the stock model: without the levels that PEFT's wrappers add."""
    found = ((name, module) for name, module in model.named_modules() if isinstance(module, PackedLinearExperts))
    return {name.replace(".base_layer", ""): module for name, module in found}


def has_trained_experts(model: nn.Module) -> bool:
    return any(experts.stacks.trained for experts in offloaded_modules(model).values())


def has_spread_trained_experts(model: nn.Module) -> bool:
    """Then no rank can save the model without the others."""
    modules = offloaded_modules(model).values()
    return any(experts.stacks.trained and len(experts.own) < experts.num_experts for experts in modules)
