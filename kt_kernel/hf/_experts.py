"""The module that takes the place of a transformers experts module."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kt_kernel.distributed._exchange import ExchangingPools
from kt_kernel.distributed._packed_file import map_or_pack
from kt_kernel.hf._options import Options
from kt_kernel.hf._origins import Origin, origin_of_module
from kt_kernel.hybrid._layer import HybridLayer
from kt_kernel.hybrid._pools import Pools
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import PackedExperts, Projection
from kt_kernel.ops._step import Rule


@dataclass(frozen=True)
class Tuning:
    """What the PEFT wrappers above the module add to one call."""

    adapters: Adapters | None = None
    dropout: float = 0.0
    rule: Rule = "exact"


class OffloadedExperts(nn.Module):
    """The weights are in `packed`, outside parameters and buffers. Empty parameters stand in for PEFT to target."""

    layer: HybridLayer

    def __init__(self, stock: Any, layout: Layout, options: Options) -> None:
        super().__init__()
        self.layout = layout
        self.options = options
        self.num_experts = layout.num_experts
        self.own = options.own_experts(layout)
        self.has_our_wrapper = False
        self.training = stock.training
        for name in layout.parameters:
            self.register_parameter(name, nn.Parameter(stock.down_proj.new_empty(0, 0, 0), requires_grad=False))
        self.normalise_outputs = None
        if getattr(stock, "has_post_expert_norm", False):
            self.normalise_outputs = type(stock)._apply_post_expert_norm
            for name, child in stock.named_children():
                self.add_module(name, child)

    @property
    def packed(self) -> PackedExperts:
        """Slot 0 holds the first of `own`."""
        return self.layer.pools.packed

    @property
    def is_transposed(self) -> bool:
        """PEFT reads this as it adapts a parameter. Its own wrapper would adapt the placeholder, and train nothing."""
        if not self.has_our_wrapper:
            raise TypeError(
                "stock PEFT cannot adapt offloaded experts: call kt_kernel.get_peft_model or kt_kernel.load_adapter, "
                "and give the trainer that model and no peft_config"
            )
        # Llama-4's module lacks the flag, and adapter files follow the flag.
        return self.layout.transposed and not self.layout.scales_input

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, tuning: Tuning | None = None
    ) -> Tensor:
        tuning = tuning or Tuning()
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
        return self.layer(x, expert_ids, routing_weights, tuning.adapters, tuning.rule, tuning.dropout)

    def _matrices(self, parameter: str) -> Iterator[tuple[int, Projection, slice]]:
        for expert in range(len(self.own)):
            for projection, rows in self.layout.parts(parameter).items():
                yield expert, projection, rows

    def load(self, fill: Callable[[PackedExperts], object], origin: Callable[[], Origin]) -> None:
        """`fill` stores this process's experts. It is not called if the packed cache has them."""
        options, allocate = self.options, partial(self.options.allocate, self.layout)
        if (folder := options.cache_folder) is None:
            fill(packed := allocate())
        else:
            name, source = origin()
            packed = map_or_pack(folder, [name, options.weights, self.own.start], source, allocate, fill)
        pools = ExchangingPools(packed, self.num_experts) if options.spreads_experts else Pools(packed)
        self.layer = HybridLayer(pools, self.own[: options.gpu_experts or 0])

    def pack(self, stock: Any) -> None:
        """Takes the weights of the module that this one replaces."""
        self.load(partial(self._store, stock), partial(origin_of_module, stock, self.layout))

    def _store(self, stock: Any, packed: PackedExperts) -> None:
        for parameter in self.layout.parameters:
            weights = getattr(stock, parameter).detach()[self.own.start :]
            weights = weights.mT if self.layout.transposed else weights
            for expert, projection, rows in self._matrices(parameter):
                packed.store(expert, projection, weights[expert, rows].cpu())
                if self.layout.has_bias:
                    bias = getattr(stock, f"{parameter}_bias")[self.own[expert], rows]
                    packed.store_bias(expert, projection, bias.cpu())

    def unpack(self) -> dict[str, Tensor]:
        """The stock module's parameters, in the model's dtype."""
        if len(self.own) < self.num_experts:
            raise ValueError("an expert_parallel rank lacks the others' experts: save the adapter, not the whole model")
        dtype = self.get_parameter("down_proj").dtype
        tensors = {name: torch.empty(shape, dtype=dtype, device="cpu") for name, shape in self.layout.shapes.items()}
        for parameter in self.layout.parameters:
            weights = tensors[parameter].mT if self.layout.transposed else tensors[parameter]
            for expert, projection, rows in self._matrices(parameter):
                weights[expert, rows] = self.packed.unpack(expert, projection)
                if self.layout.has_bias:
                    tensors[f"{parameter}_bias"][expert, rows] = self.packed.unpack_bias(expert, projection)
        return tensors

    def merged(self, parameter: str, lora: Lora) -> Iterator[tuple[int, Projection, Tensor]]:
        """Each matrix of `parameter` plus the adapter's product, rounded once."""
        a, b = (factor.detach()[self.own.start :].to("cpu", torch.float32).contiguous() for factor in (lora.a, lora.b))
        for expert, projection, rows in self._matrices(parameter):
            weight = self.packed.unpack(expert, projection).float()
            yield expert, projection, weight.addmm_(b[expert, rows], a[expert], alpha=lora.scale).bfloat16()

    def merge(self, parameter: str, lora: Lora) -> None:
        """Quantised experts become BF16 for good: quantising the sum would lose most of the adapter."""
        self.packed.dequantise()
        for expert, projection, weight in self.merged(parameter, lora):
            self.packed.store(expert, projection, weight)
        self.layer.keep_resident(self.layer.resident_ids)

    def extra_repr(self) -> str:
        layout = self.layout
        return (
            f"experts={layout.num_experts}, hidden={layout.hidden_size}, intermediate={layout.intermediate_size}, "
            f"activation={layout.epilogue.kind}"
        )


def offloaded_modules(model: nn.Module) -> dict[str, OffloadedExperts]:
    """By their names in the stock model: without the levels that PEFT's wrappers add."""
    modules = model.named_modules()
    return {name.replace(".base_layer", ""): module for name, module in modules if isinstance(module, OffloadedExperts)}
