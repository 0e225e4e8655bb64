"""Records as token ids and labels, and the split into training and held-out examples."""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kt_kernel.cli._files import DataError
from kt_kernel.cli._records import Record, Turns, read_records
from kt_kernel.cli._report import say
from kt_kernel.cli._settings import Settings

Example = dict[str, list[int]]

IGNORED = -100
_MOST_HELD_OUT = 256


def read_examples(paths: Sequence[Path], tokenizer: Any, settings: Settings) -> list[Example]:
    """Long text continues in further examples. Other records are cut, and that is reported."""
    examples, max_length = [], settings.max_length
    for path in paths:
        skipped: list[DataError] = []
        records = read_records(path, settings.encoding, skipped if settings.skip_bad_records else None)
        cut, dropped = [], []
        for record in records:
            ids, prompt_length = _tokenise(record, tokenizer)
            labels = [IGNORED] * prompt_length + ids[prompt_length:]
            if record.kind == "text":
                # The first token of an example is never predicted, so each starts on the last of the one before.
                starts = range(0, len(ids) - 1, max_length - 1)
            elif prompt_length >= max_length:
                starts = range(0)
                dropped.append(record.line)
            else:
                starts = range(1)
                cut += [record.line] * (len(ids) > max_length)
            examples += [{"input_ids": ids[i : i + max_length], "labels": labels[i : i + max_length]} for i in starts]
        kinds = Counter(record.kind for record in records)
        say("data", f"{path}: records: " + ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()))
        if skipped:
            say("", f"{len(skipped):,} left out as bad; the first is {skipped[0]}")
        for lines, fate in ((cut, "cut to"), (dropped, "left out, as the prompt alone fills")):
            if lines:
                say("", f"{len(lines):,} {fate} --max-length {max_length}; the first is on line {lines[0]}")
    if not examples:
        raise ValueError(f"no record has anything to learn within --max-length {max_length}")
    return examples


def _tokenise(record: Record, tokenizer: Any) -> tuple[list[int], int]:
    """The ids, and how many of them belong to the prompt."""
    prompt, target = record.prompt, record.target
    if record.kind == "Alpaca" and not tokenizer.chat_template:
        prompt, target = _plain(prompt) + "assistant:\n", _plain(target).removeprefix("assistant:\n").rstrip()
    if isinstance(prompt, str) and isinstance(target, str):
        prompt_ids, ids = tokenizer([prompt, prompt + target], verbose=False)["input_ids"]
        if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
            ids = [*ids, tokenizer.eos_token_id]
    else:
        texts = [_render(record, prompt, tokenizer, True), _render(record, [*prompt, *target], tokenizer, False)]
        prompt_ids, ids = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    # Tokens can merge across the boundary: the target starts where the two sequences part.
    return ids, next((i for i, (a, b) in enumerate(zip(prompt_ids, ids, strict=False)) if a != b), len(prompt_ids))


def _plain(turns: Any) -> str:
    return "".join(f"{turn['role']}:\n{turn['content']}\n\n" for turn in turns)


def _render(record: Record, turns: Turns | Any, tokenizer: Any, is_prompt: bool) -> str:
    if not turns:
        return ""
    if not tokenizer.chat_template:
        cause = "a chat record, but the tokenizer has no chat template; give one with --chat-template"
        raise DataError(record.path, record.line, cause)
    try:
        return tokenizer.apply_chat_template(turns, tools=record.tools, add_generation_prompt=is_prompt, tokenize=False)
    except Exception as error:  # A template is a program, and may raise anything.
        raise DataError(record.path, record.line, f"the chat template refuses this record: {error}") from error


def hold_out(examples: list[Example], fraction: float, seed: int) -> tuple[list[Example], list[Example]]:
    """(training, held out). Copies of a held-out example are not trained on."""
    if not fraction:
        return examples, []
    distinct = {tuple(example["input_ids"]): example for example in examples}
    if len(distinct) < 2:
        raise ValueError(
            "the data gives one distinct example, so none can be held out: "
            "lower --max-length, or give --eval-data or --eval-fraction 0"
        )
    count = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1, _MOST_HELD_OUT)
    held_out = {key: distinct[key] for key in random.Random(seed).sample(list(distinct), count)}
    return [example for example in examples if tuple(example["input_ids"]) not in held_out], list(held_out.values())
