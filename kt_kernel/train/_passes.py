"""A trainer that follows a plan: it checkpoints some layers, and sends several batches through the model at once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from kt_kernel.data._examples import Example
from kt_kernel.models._configs import experts_per_token
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.models._keeping import keep_through_checkpoints
from kt_kernel.ops._memory import return_freed_memory
from kt_kernel.train._activations import decoder_layers
from kt_kernel.train._run_plan import RunPlan
from kt_kernel.train._trainers import Batch, Trainer

_PARTS = "parts"
_LEAST_SHARE = 0.6  # A pass with this share of another's tokens can reuse its buffers.


@dataclass
class _Part:
    """The examples of one batch. Accelerate does not look into this, as it would into a list."""

    rows: list[Example]


def _places(parts: list[_Part], is_joined: bool) -> Iterator[tuple[slice, slice]]:
    """The rows and the positions that each batch has in its pass. If that `is_joined`, it is one row."""
    first = 0
    for part in parts:
        lengths = [len(row["input_ids"]) for row in part.rows]
        own = slice(first, first := first + (sum(lengths) if is_joined else len(lengths)))
        yield (slice(0, 1), own) if is_joined else (own, slice(max(lengths)))


def _balancing_loss(
    logits: Sequence[Tensor], top_k: int, places: list[tuple[slice, slice]], mask: Tensor | None
) -> Tensor:
    """The mean over the batches of a pass. That of all their tokens together would be another loss."""
    losses, rows, experts = [], places[-1][0].stop, logits[0].shape[-1]
    for own in places:
        layers: Any = tuple(one.view(rows, -1, experts)[own].flatten(0, 1) for one in logits)
        losses.append(load_balancing_loss_func(layers, experts, top_k, None if mask is None else mask[own]))
    return torch.stack(losses).mean()  # type: ignore[arg-type]


class PlannedTrainer(Trainer):
    merged = 1
    _is_tight = False
    _buffers_for = 0  # the tokens of the pass for which the kept buffers were made

    def follow(self, planned: RunPlan) -> None:
        plan, model = planned.plan, self.model
        self.merged, collate = plan.merged, self.data_collator
        activations = planned.demand.activations.total(plan.checkpointed + plan.repeated, plan.merged)
        self._is_tight = plan.peak + activations > planned.supply.usable
        if self.merged > 1:
            self.data_collator = lambda rows: collate(rows) | {_PARTS: [_Part(rows)]}
        if plan.checkpointed and not self.settings.gradient_checkpointing:
            model.activation_checkpointing_enable()
            model.disable_input_require_grads()  # Only reentrant checkpointing needs it.
            chosen = set(decoder_layers(model)[: plan.checkpointed])
            for layer in decoder_layers(model):
                vars(layer)["gradient_checkpointing"] = layer in chosen
            kept = set(offloaded_modules(decoder_layers(model)[plan.repeated : plan.checkpointed]).values())
            for name, module in model.named_modules():
                if module in kept:
                    keep_through_checkpoints(model, name)

    def get_batch_samples(self, *arguments: Any) -> tuple[list[Batch], Any]:
        """Trainer counts the batches of a step, so an empty one stays in the place of each that has joined a later one.

        Batches are merged only with others of their size, since DPO gives each batch the same weight.
        """
        batches, learned_tokens = super().get_batch_samples(*arguments)
        if self.merged == 1:
            return batches, learned_tokens
        passes: list[Batch] = []
        for _, alike in groupby((batch[_PARTS][0] for batch in batches), key=lambda part: len(part.rows)):
            parts = list(alike)
            for group in (parts[first : first + self.merged] for first in range(0, len(parts), self.merged)):
                whole = self.data_collator([row for part in group for row in part.rows]) | {_PARTS: group}
                passes += [*({} for _ in group[1:]), whole]
        return passes, learned_tokens

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        if not inputs:
            return torch.zeros((), device=self.args.device)
        self._fit_buffers(inputs["input_ids"].numel())
        if len(parts := inputs.pop(_PARTS, ())) < 2:
            return super().training_step(model, inputs, num_items_in_batch)
        with self._counting_as(parts, inputs.get("attention_mask")):
            return super().training_step(model, inputs, num_items_in_batch)

    @contextmanager
    def _counting_as(self, parts: list[_Part], mask: Tensor | None) -> Iterator[None]:
        """The losses that are means over a batch get the weight of all the batches in the pass."""
        logits: list[Tensor] = []
        places = list(_places(parts, self._joins_rows))

        def note_logits(_: nn.Module, __: object, output: Any) -> None:
            logits.extend(getattr(output, "router_logits", None) or ())

        def balance_apart(_: nn.Module, __: object, output: Any) -> None:
            if logits and not self.settings.dpo:  # A config can ask for the logits, which DPO does not use.
                output.aux_loss = _balancing_loss(logits, experts_per_token(self.model.config) or 1, places, mask)

        batches = self.current_gradient_accumulation_steps
        causal = self.model.get_base_model() if self.settings.has_adapters else self.model
        with ExitStack() as afterwards:
            afterwards.enter_context(causal.base_model.register_forward_hook(note_logits))
            afterwards.enter_context(self.model.register_forward_hook(balance_apart, prepend=True))
            afterwards.callback(setattr, self, "current_gradient_accumulation_steps", batches)
            self.current_gradient_accumulation_steps: Any = batches / len(parts)
            yield

    def _fit_buffers(self, tokens: int) -> None:
        """The buffers of a pass of another size would lie idle, and a tight plan has no room for that."""
        if self._is_tight and not _LEAST_SHARE * self._buffers_for <= tokens <= self._buffers_for:
            return_freed_memory()
            self._buffers_for = tokens

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """The plan gives a save the room of a step."""
        if self._is_tight:
            return_freed_memory()
        super().save_model(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = super().train(*args, **kwargs)
        return_freed_memory()
        return result
