"""Llama-4's stock block runs every expert on every token. This one runs the chosen experts only."""

from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class SparseLlama4Moe(Llama4TextMoe):
    """A subclass, because transformers finds the modules that return router logits by their class."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(hidden_states)
        chosen = logits.topk(self.top_k, dim=1).indices
        routed = self.experts(hidden_states, chosen, scores.gather(1, chosen))
        return self.shared_expert(hidden_states) + routed, logits
