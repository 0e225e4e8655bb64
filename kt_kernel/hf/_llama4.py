"""What Llama-4 needs beyond the other families."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel


def sparse_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The stock block runs every expert on every token. With this forward it runs the chosen experts only."""
    hidden_states = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden_states)
    chosen = logits.topk(block.top_k, dim=1).indices
    routed = block.experts(hidden_states, chosen, scores.gather(1, chosen))
    return block.shared_expert(hidden_states) + routed, logits


def name_backbone(model: Any) -> None:
    """The text model's `base_model_prefix` names no module of its own, and TRL calls the backbone through it."""
    if isinstance(model, PreTrainedModel) and model.base_model is model and hasattr(model, "model"):
        model.base_model_prefix = "model"
