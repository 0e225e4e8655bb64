"""A request that is spread over several keys of a record, gathered so that none of it is lost."""

import re
from typing import Any

from kt_kernel.data._meaning import refusal
from kt_kernel.data._turns import Fields, Turns, string, turn

QUESTIONS = ("instruction", "question", "query", "problem")
_CHOICES = ("choices", "options")
_MATERIAL = ("input", "context", "contexts", "passage", "passages", "document", "documents", *_CHOICES)
PARTS = (*QUESTIONS, *_MATERIAL)
SYSTEMS = ("system", "system_prompt", "system_message")
# A shorter text may occur in another by chance, as the input 2 does in "Add 2 to this".
_TELLING = 20


def _plain(text: str) -> str:
    return "".join(text.split()).casefold()


def holds(whole: str, part: str) -> bool:
    """A short part must be whole words. A long one may have been spaced or capitalised anew."""
    part, start = part.strip(), -1
    if len(part) >= _TELLING:
        return part in whole or _plain(part) in _plain(whole)
    for _ in range(100):  # A text can be made to match almost everywhere.
        if (start := whole.find(part, start + 1)) < 0:
            break
        if not re.search(r"\w", whole[max(start - 1, 0) : start] + whole[start + len(part) :][:1], re.ASCII):
            return True
    return False


def _text(name: str, value: Any) -> str:
    try:
        if name in _CHOICES and isinstance(value, dict):
            return "\n".join(f"{string(name, label)}. {string(name, item)}" for label, item in value.items())
        return "\n".join(string(name, item) for item in value) if isinstance(value, list) else string(name, value)
    except ValueError as error:
        raise refusal(name, f"{error}, as it is a part of the request") from error


def _parts(fields: Fields) -> dict[str, str]:
    """`text` is a passage to ask about, unless it is Alpaca's: the whole record again, under headings."""
    parts = {name: _text(name, fields[name]) for name in PARTS if name in fields}
    if isinstance(text := fields.get("text"), str) and "input" not in fields:
        asked = [fields[name] for name in (*QUESTIONS, "prompt") if isinstance(fields.get(name), str)]
        parts |= {"text": text} if asked and not any(holds(text, one) for one in asked if one.strip()) else {}
    return {name: text for name, text in parts.items() if text.strip()}


def _beyond(whole: str, parts: dict[str, str]) -> list[str]:
    """The parts that `whole` does not have already."""
    is_copy = any(holds(whole, text) for name, text in parts.items() if name in QUESTIONS)
    known = (name for name, text in parts.items() if (is_copy or len(text) >= _TELLING) and holds(whole, text))
    left_out = {parts[name] for name in known} | {whole}
    return [text for text in dict.fromkeys(parts.values()) if text not in left_out]


def request(fields: Fields, answers: list[str]) -> str:
    """A `prompt` comes last, since a completion continues it. One that repeats the request and its answer is a copy."""
    parts, prompt = _parts(fields), string("prompt", fields.get("prompt", ""))
    is_copy = any(holds(prompt, parts[name]) for name in QUESTIONS if name in parts)
    if not prompt.strip() or (is_copy and any(prompt.rstrip().endswith(one.strip()) for one in answers)):
        asked = dict.fromkeys(text for name, text in parts.items() if name in QUESTIONS)
        return "\n\n".join([*asked, *(text for name, text in parts.items() if name not in QUESTIONS)]) or prompt
    first = [text for text in _beyond(prompt, parts) if text == parts.get("instruction")]
    return "\n\n".join([*first, *(text for text in _beyond(prompt, parts) if text not in first), prompt])


def after_system(turns: Turns) -> int:
    return next((i for i, one in enumerate(turns) if one["role"] not in ("system", "developer")), len(turns))


def with_request(fields: Fields, turns: Turns) -> Turns:
    """Whatever the turns lack of it goes before the user's first words. If they have those, a `prompt` is a copy."""
    index = after_system(turns)
    is_asked = index < len(turns) and turns[index]["role"] == "user"
    parts = _parts({key: value for key, value in fields.items() if key != "text"})
    if not is_asked and isinstance(prompt := fields.get("prompt"), str) and prompt.strip():
        parts["prompt"] = string("prompt", prompt)
    if not parts or not (lacking := _beyond("\n".join(one["content"] for one in turns), parts)):
        return turns
    if is_asked:
        first = turns[index] | {"content": "\n\n".join([*lacking, turns[index]["content"]])}
        return [*turns[:index], first, *turns[index + 1 :]]
    return [*turns[:index], turn("user", "\n\n".join(lacking)), *turns[index:]]
