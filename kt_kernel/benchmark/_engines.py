"""One random MoE layer with LoRA, as kt-moe, plain PyTorch and PEFT each run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from kt_kernel.benchmark._shapes import Shape
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._moe import moe
from kt_kernel.ops._packed import PROJECTIONS, PackedExperts, Projection
from kt_kernel.ops._store import Placement

_SCALE = 2.0


@dataclass(frozen=True)
class Batch:
    x: Tensor
    ids: Tensor
    weights: Tensor
    grad_output: Tensor

    @classmethod
    def draw(cls, shape: Shape, tokens: int, dtype: torch.dtype) -> "Batch":
        """Experts differ in popularity, log-normally, as they do under a trained router."""
        source = torch.Generator().manual_seed(tokens)
        popularity = torch.empty(shape.experts).log_normal_(0, 0.6, generator=source)
        ids = popularity.expand(tokens, -1).multinomial(shape.top_k, generator=source)
        x, grad_output = torch.randn(2, tokens, shape.hidden, generator=source).bfloat16().to(dtype)
        return cls(x, ids, torch.randn(ids.shape, generator=source).softmax(1), grad_output)


@dataclass(frozen=True)
class Engine:
    forward: Callable[[Tensor, Tensor, Tensor], Tensor]
    trained: Sequence[Tensor]
    dtype: torch.dtype

    def step(self, batch: Batch) -> tuple[Tensor, ...]:
        """The output, then the gradients of x, of the routing weights and of the adapters."""
        x, weights = (tensor.detach().requires_grad_() for tensor in (batch.x, batch.weights))
        output = self.forward(x, batch.ids, weights)
        inputs = [x, weights, *self.trained]
        return output.detach(), *torch.autograd.grad(output, inputs, batch.grad_output, allow_unused=True)


class Layer:
    """Base matrices are made on demand, so only the engine's own copy fills memory.

    Gate and up share their A, as they do under PEFT.
    """

    def __init__(self, shape: Shape, rank: int) -> None:
        self.shape, self.rank = shape, rank
        source = torch.Generator().manual_seed(0)
        experts, hidden, inner = shape.experts, shape.hidden, shape.intermediate

        def draw(*sizes: int, gain: float = 1.0) -> Tensor:
            return torch.randn(sizes, generator=source).mul_(gain * sizes[-1] ** -0.5).bfloat16()

        self._first = {"gate": draw(inner, hidden), "up": draw(inner, hidden), "down": draw(hidden, inner)}
        self.adapters = [
            draw(experts, rank, hidden),
            draw(experts, 2 * inner, rank, gain=0.2),
            draw(experts, rank, inner),
            draw(experts, hidden, rank, gain=0.2),
        ]

    def matrix(self, expert: int, projection: Projection) -> Tensor:
        return self._first[projection].roll(expert, dims=1)

    def gate_up(self, expert: int) -> Tensor:
        return torch.cat([self.matrix(expert, "gate"), self.matrix(expert, "up")])


def pack(layer: Layer, placement: Placement, weights: str = "bf16", products: str = "auto") -> PackedExperts:
    shape = layer.shape
    packed = PackedExperts(
        shape.experts,
        shape.hidden,
        shape.intermediate,
        placement=placement,
        weight_format=FORMATS[weights],
        products=products,
    )
    for expert in range(shape.experts):
        for projection in PROJECTIONS:
            packed.store(expert, projection, layer.matrix(expert, projection))
    return packed


def trained_adapters(layer: Layer) -> tuple[Adapters, list[Tensor]]:
    trained = [tensor.clone().requires_grad_() for tensor in layer.adapters]
    return Adapters(gate_up=Lora(trained[0], trained[1], _SCALE), down=Lora(trained[2], trained[3], _SCALE)), trained


def kt_moe(layer: Layer, placement: Placement, weights: str, products: str = "auto") -> Engine:
    packed, (adapters, trained) = pack(layer, placement, weights, products), trained_adapters(layer)
    return Engine(partial(moe, packed, adapters=adapters), trained, torch.bfloat16)


def pytorch(layer: Layer, dtype: torch.dtype, only: Sequence[int] | None = None) -> Engine:
    """One gather, two fused GEMMs and four thin ones an expert, one scatter. It can hold `only` some experts."""
    held = {}
    for expert in range(layer.shape.experts) if only is None else only:
        base = [layer.gate_up(expert).to(dtype), layer.matrix(expert, "down").to(dtype)]
        held[expert] = base + [tensor[expert].to(dtype, copy=True).requires_grad_() for tensor in layer.adapters]

    def adapted(rows: Tensor, base: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return linear(rows, base).addmm_(linear(rows, a), b.mT, alpha=_SCALE)

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        by_expert, slots = ids.view(-1).sort()
        busy, counts = (part.tolist() for part in by_expert.unique_consecutive(return_counts=True))
        tokens = slots.div(ids.shape[1], rounding_mode="floor")
        shares = weights.view(-1, 1).index_select(0, slots).to(dtype).split(counts)
        parts = []
        for expert, rows, share in zip(busy, x.index_select(0, tokens).split(counts), shares, strict=True):
            gate_up, down, *lora = held[expert]
            gate, up = adapted(rows, gate_up, *lora[:2]).chunk(2, dim=1)
            parts.append(adapted(silu(gate) * up * share, down, *lora[2:]))
        return x.new_zeros(x.shape).index_add_(0, tokens, torch.cat(parts))

    return Engine(forward, [tensor for tensors in held.values() for tensor in tensors[2:]], dtype)


def peft(layer: Layer, dtype: torch.dtype) -> Engine:
    """transformers' experts, as they run by default, with PEFT's FP32 adapters on their parameters."""
    from peft import LoraConfig, get_peft_model
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    shape = layer.shape
    sizes = {"num_local_experts": shape.experts, "hidden_size": shape.hidden, "intermediate_size": shape.intermediate}
    aligned = shape.hidden % 8 == shape.intermediate % 8 == 0  # The grouped GEMM takes no other sizes.
    others = {"num_attention_heads": 1, "experts_implementation": "grouped_mm" if aligned else "eager"}
    config = MixtralConfig.from_dict(sizes | others | {"num_experts_per_tok": shape.top_k})
    block: Any = torch.nn.Module()
    block.experts = MixtralExperts(config).to(dtype).requires_grad_(False)
    for expert in range(shape.experts):
        block.experts.gate_up_proj[expert] = layer.gate_up(expert)
        block.experts.down_proj[expert] = layer.matrix(expert, "down")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=layer.rank, lora_alpha=int(_SCALE * layer.rank), target_modules=[], target_parameters=targets)
    get_peft_model(block, lora)
    trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
    for parameter, adapter in zip(trained, layer.adapters, strict=True):
        is_a = adapter is layer.adapters[0] or adapter is layer.adapters[2]
        parameter.data.copy_(adapter.flatten(0, 1) if is_a else adapter.permute(1, 2, 0).flatten(1))
    return Engine(lambda x, ids, weights: block.experts(x, ids, weights.to(dtype)), trained, dtype)


def relative_error(layer: Layer, batch: Batch, results: Sequence[Tensor]) -> float:
    """The worse of the output and x's gradient, against FP32, on the batch's first two tokens."""
    head = Batch(batch.x[:2].float(), batch.ids[:2], batch.weights[:2], batch.grad_output[:2].float())
    wanted = pytorch(layer, torch.float32, only=head.ids.unique().tolist()).step(head)
    return float(torch.stack([(results[i][:2] - wanted[i]).norm() / wanted[i].norm() for i in (0, 1)]).max())
