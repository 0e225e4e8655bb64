"""Llama-4's stock block runs every expert on every token. With this forward it runs the chosen experts only."""

from typing import Any

from torch import Tensor


def sparse_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    hidden_states = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden_states)
    chosen = logits.topk(block.top_k, dim=1).indices
    routed = block.experts(hidden_states, chosen, scores.gather(1, chosen))
    return block.shared_expert(hidden_states) + routed, logits
