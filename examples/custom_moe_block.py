"""Train a transformers model whose MoE block calls `KTMoEWrapper` directly.

    python examples/custom_moe_block.py

This is the route for a model of your own. For a stock checkpoint, `kt_kernel.from_pretrained` does the same.
The model here is tiny and random, and it learns to count in steps of three.
"""

import torch
from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from kt_kernel import KTMoEWrapper

VOCABULARY = 50


class LoraMoeBlock(nn.Module):
    """Keeps a stock block's router, hands its experts to the wrapper, and owns their six adapters."""

    def __init__(self, stock: nn.Module, layer_idx: int, rank: int = 8, alpha: float = 16.0) -> None:
        super().__init__()
        self.router = stock.gate
        gate, up = stock.experts.gate_up_proj.detach().chunk(2, dim=1)
        down = stock.experts.down_proj.detach()
        experts, hidden, intermediate = down.shape

        # In the wrapper's order: A then B, for gate, up and down. B starts at zero, so the model starts unchanged.
        self.adapters = nn.ParameterList()
        for weight in (gate, up, down):
            _, outputs, inputs = weight.shape
            self.adapters.append(torch.randn(experts, rank, inputs) * inputs**-0.5)
            self.adapters.append(torch.zeros(experts, outputs, rank))

        self.experts = KTMoEWrapper(
            layer_idx=layer_idx,
            num_experts=experts,
            num_experts_per_tok=self.router.top_k,
            hidden_size=hidden,
            moe_intermediate_size=intermediate,
            method="AMXBF16_SFT",  # The name picks the weight format; it runs on any CPU.
            mode="sft",
            lora_rank=rank,
            lora_alpha=alpha,
        )
        self.experts.load_weights_from_tensors(gate, up, down, torch.arange(experts))
        # The wrapper reads these very tensors at every call, so an optimizer's steps need no refresh.
        self.experts.init_lora_weights(*self.adapters)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        rows = hidden_states.flatten(0, 1)
        _, weights, expert_ids = self.router(rows)
        return self.experts(rows, expert_ids, weights).view_as(hidden_states)


def stock_model() -> Qwen3MoeForCausalLM:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        moe_intermediate_size=48,
        num_experts=6,
        num_experts_per_tok=2,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    return Qwen3MoeForCausalLM(config)


def convert(model: Qwen3MoeForCausalLM) -> Qwen3MoeForCausalLM:
    """Afterwards the experts' adapters are the only trainable parameters."""
    model.requires_grad_(False)
    for index, layer in enumerate(model.model.layers):
        layer.mlp = LoraMoeBlock(layer.mlp, index)
    return model


def counting(sequences: int, length: int = 16) -> torch.Tensor:
    return (torch.randint(VOCABULARY, (sequences, 1)) + 3 * torch.arange(length)) % VOCABULARY


def main(steps: int = 60) -> list[float]:
    model = convert(stock_model())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for step in range(1, steps + 1):
        tokens = counting(8)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 1 or step % 10 == 0:
            print(f"step {step:3}  loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
