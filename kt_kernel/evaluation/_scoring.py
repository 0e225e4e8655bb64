"""One model's losses and greedy answers, computed in batches of similar lengths."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import StoppingCriteria, StoppingCriteriaList

from kt_kernel.chat._conversation import Conversation
from kt_kernel.chat._reply import Reader
from kt_kernel.data._collator import with_pictures
from kt_kernel.data._examples import IGNORED, Example, apart
from kt_kernel.data._processor import Processor
from kt_kernel.data._tokens import Tokenizer
from kt_kernel.evaluation._cases import Case
from kt_kernel.models.dense._logits import deferring, scores_of

_SCORED_TOKENS = 2048  # in a pass, padding included
_PLAIN_LOGITS = 128  # rows that are widened to FP32 at once, where the head is PyTorch's
# The cache of keys and values that a batch may have, for each of its answers. It does not follow the free memory,
# because an answer's last bits depend on its batch.
_CACHED_TOKENS = 512


@dataclass
class Result:
    """What one model made of one record. `surprise` is the summed loss of `tokens` tokens."""

    answer: str | None = None
    is_cut_off: bool = False
    is_match: bool | None = None
    surprise: float = 0.0
    tokens: int = 0
    prefers_chosen: bool | None = None


def _padded(rows: list[list[int]], value: int, side: str) -> Tensor:
    return nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, value, side)


def _inputs(
    rows: list[Example], padding: int, side: str, processor: Processor | None, device: torch.device
) -> dict[str, Tensor]:
    def pad(rows: list[Example]) -> dict[str, Tensor]:
        ids = [row["input_ids"] for row in rows]
        mask = _padded([[1] * len(row) for row in ids], 0, side)
        return {"input_ids": _padded(ids, padding, side), "attention_mask": mask}

    return {name: tensor.to(device) for name, tensor in with_pictures(pad, processor)(rows).items()}


def _within_budget(rows: list[Example]) -> Iterator[list[int]]:
    """The rows' numbers in batches, the longest first."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]["input_ids"]))
    start = 0
    while start < len(order):
        count = max(_SCORED_TOKENS // len(rows[order[start]]["input_ids"]), 1)
        yield order[start : start + count]
        start += count


def _token_losses(model: Any, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
    """In the shape of `targets`. Our head never holds all the logits."""
    with deferring(model.get_output_embeddings()):
        logits = model(**inputs, use_cache=False).logits
    if (scores := scores_of(logits, targets)) is not None:
        return -scores.log_probability
    rows, wanted = (one.flatten(0, 1).split(_PLAIN_LOGITS) for one in (logits, targets.to(logits.device)))
    losses = [nn.functional.cross_entropy(a.float(), b, reduction="none") for a, b in zip(rows, wanted, strict=True)]
    return torch.cat(losses).view(targets.shape)


def _surprises(model: Any, processor: Processor | None, rows: list[Example], label: str) -> list[float]:
    surprises = [0.0] * len(rows)
    for batch in tqdm([*_within_budget(rows)], desc=f"{label}: loss", leave=False, delay=2, disable=None):
        inputs = _inputs([rows[index] for index in batch], 0, "right", processor, model.device)
        targets = _padded([[*rows[index]["labels"][1:], IGNORED] for index in batch], IGNORED, "right")
        for index, losses in zip(batch, _token_losses(model, inputs, targets), strict=True):
            surprises[index] = float(losses.double().sum())
    if not all(map(math.isfinite, surprises)):
        raise RuntimeError(f"the outputs of the {label} model are not finite")
    return surprises


class _Ended(StoppingCriteria):
    """Ends each row of a batch where `kt-moe chat` would end it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Any:
        ended = [self._reader.parts(row, is_whole=False).is_ended for row in input_ids.tolist()]
        return torch.tensor(ended, device=input_ids.device)


def _answer(
    style: Conversation, processor: Processor | None, batch: list[tuple[Case, Result]], max_tokens: int
) -> None:
    """`style` knows the model's context, and how its answers end."""
    padding = min(style.ends, default=0)
    inputs = _inputs([case.asked for case, _ in batch], padding, "left", processor, style.model.device)
    start = inputs["input_ids"].shape[1]
    reader = Reader(style.tokenizer, style.marks, style.ends, start, lambda _: None)
    sequences = style.model.generate(
        **inputs,
        max_new_tokens=min(max_tokens, style.context - start),
        do_sample=False,
        repetition_penalty=1.0,  # A model's own would count the padding, so an answer would depend on its batch.
        eos_token_id=style.ends or None,
        pad_token_id=padding,
        stopping_criteria=StoppingCriteriaList([_Ended(reader)]),
        use_cache=True,
        return_dict_in_generate=True,
    ).sequences
    for (case, result), sequence in zip(batch, sequences.tolist(), strict=True):
        reply = reader.parts(sequence, is_whole=True)
        result.answer, result.is_cut_off = reply.answer.strip(), not reply.is_ended
        if case.question.reference is not None:
            result.is_match = reply.is_ended and result.answer == case.question.reference


@torch.no_grad()
def score(
    model: Any,
    tokenizer: Tokenizer,
    processor: Processor | None,
    cases: list[Case],
    label: str,
    batch_size: int,
    max_tokens: int,
) -> list[Result]:
    """One result for each case. Of a pair, the chosen side gives the loss."""
    results = [Result() for _ in cases]
    examples = [(result, apart(one)) for case, result in zip(cases, results, strict=True) for one in case.examples]
    surprises = iter(_surprises(model, processor, [side for _, sides in examples for side in sides], label))
    for result, (first, *rejected) in examples:
        result.surprise += (surprise := next(surprises))
        result.tokens += sum(token != IGNORED for token in first["labels"][1:])
        if rejected:
            result.prefers_chosen = surprise < next(surprises)

    asked = [pair for pair in zip(cases, results, strict=True) if pair[0].prompt_ids]
    asked.sort(key=lambda pair: -len(pair[0].prompt_ids))
    with tqdm(total=len(asked), desc=f"{label}: answers", leave=False, delay=2, disable=None) as bar:
        for is_chat in {case.is_chat for case, _ in asked}:
            style = Conversation(model, tokenizer, None, not is_chat)
            waiting = [pair for pair in asked if pair[0].is_chat == is_chat]
            while waiting:
                longest = len(waiting[0][0].prompt_ids) + max_tokens
                fitting = min(batch_size, max(batch_size * _CACHED_TOKENS // longest, 1))
                # A prompt near the end of the context would cut the answers of its whole batch short.
                count = 1 if longest > style.context else fitting
                batch, waiting = waiting[:count], waiting[count:]
                _answer(style, processor, batch, max_tokens)
                bar.update(len(batch))
    return results
