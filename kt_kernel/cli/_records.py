"""Training records in the common layouts, brought to one form."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kt_kernel.cli._files import DataError, JsonValues, is_json, read_text

Turns = list[dict[str, Any]]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_TURNS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "question")
_ANSWERS = ("completion", "output", "response", "answer")
_LAYOUTS = '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'


@dataclass(frozen=True)
class Record:
    """The loss covers `target` and not `prompt`. Both are strings, or both are chat turns."""

    path: Path
    line: int
    kind: str
    prompt: str | Turns
    target: str | Turns
    tools: list[Any] | None = None


def read_records(path: Path, encoding: str | None = None, skipped: list[DataError] | None = None) -> list[Record]:
    """A bad record raises, or joins `skipped` if that is given. Invalid JSON always raises."""
    text = read_text(path, encoding)
    if not is_json(path, text):
        records = [Record(path, 1, "text", "", text.lstrip("\n").rstrip())] if text.strip() else []
    else:
        records = []
        for line, value in _values(path, text):
            try:
                records.append(Record(path, line, *_parse(value)))
            except ValueError as error:
                if skipped is None:
                    raise DataError(path, line, f"{error} (--skip-bad-records leaves it out)") from error
                skipped.append(DataError(path, line, str(error)))
    if not records:
        raise skipped[0] if skipped else ValueError(f"{path} holds no records")
    return records


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Opens wrappers such as {"data": [...]}."""
    values = JsonValues(path, text)
    for line, value in values:
        keys = _lists_of_records(value)
        if len(keys) > 1:
            raise DataError(path, line, f"several lists of records ({', '.join(keys)}); save each in its own file")
        if keys:
            yield from zip(values.lines_of(keys[0], value[keys[0]]), value[keys[0]], strict=True)
        else:
            yield line, value


def _lists_of_records(value: Any) -> list[str]:
    def is_record(item: Any) -> bool:
        known = (*_TURNS, *_QUESTIONS, *_ANSWERS, "prompt", "text")
        return isinstance(item, dict) and any(_name(key) in known for key in item)

    if not isinstance(value, dict) or is_record(value):
        return []
    return [
        key
        for key, items in value.items()
        if isinstance(items, list) and any(map(is_record, items)) and all(isinstance(item, dict) for item in items)
    ]


def _name(key: str) -> str:
    return key.strip().lower()


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, which exports of mixed tables put in every unused column."""
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None and fields.setdefault(_name(key), item) is not item:
            raise ValueError(f'the key "{_name(key)}" appears twice, in different spellings')
    return fields


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in fields), None)


def _parse(value: Any) -> tuple[Any, ...]:
    """The fields of a Record, from `kind` on."""
    if isinstance(value, list):
        value = {"messages": value}
    if isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, dict):
        raise ValueError(f"a record must be an object with {_LAYOUTS}, not {json.dumps(value)}")
    fields = _fields(value)
    if name := _first(fields, _TURNS):
        turns = _with_system(fields, _turns(name, fields[name]))
        if not any(turn["role"] == "assistant" and (turn["content"].strip() or "tool_calls" in turn) for turn in turns):
            raise ValueError(f'"{name}" has no assistant turn to learn from')
        return "chat" if name == "messages" else "ShareGPT", [], turns, _tools(fields)
    question, answer = _first(fields, (*_QUESTIONS, "prompt", "input")), _first(fields, _ANSWERS)
    if question and answer:
        return _parse_completion(fields, answer) if question == "prompt" else _parse_alpaca(fields, question, answer)
    if "text" in fields:
        return "text", "", _filled("text", fields["text"])
    found = ", ".join(f'"{key}"' + " (null)" * (item is None) for key, item in value.items()) or "no keys"
    raise ValueError(f"a record needs {_LAYOUTS}; this one has {found}")


def _parse_completion(fields: dict[str, Any], answer: str) -> tuple[Any, ...]:
    prompt, completion = fields["prompt"], fields[answer]
    if not isinstance(prompt, list) and not isinstance(completion, list) and not fields.get("system"):
        return "prompt/completion", _string("prompt", prompt), _filled(answer, completion)
    prompt = _turns("prompt", prompt) if isinstance(prompt, list) else [_turn("user", _filled("prompt", prompt))]
    if isinstance(completion, list):
        completion = _turns(answer, completion)
    else:
        completion = [_turn("assistant", _filled(answer, completion))]
    return "prompt/completion", _with_system(fields, prompt), completion, _tools(fields)


def _parse_alpaca(fields: dict[str, Any], question: str, answer: str) -> tuple[Any, ...]:
    names = dict.fromkeys((question, "input", "context"))
    parts = [_string(name, fields[name]) for name in names if name in fields]
    request = _filled(question, "\n\n".join(part for part in parts if part.strip()))
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError('"history" must be a list of [request, answer] pairs')
    turns = [
        _turn(role, _string("history", text))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    prompt = _with_system(fields, [*turns, _turn("user", request)])
    return "Alpaca", prompt, [_turn("assistant", _filled(answer, fields[answer]))]


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _with_system(fields: dict[str, Any], turns: Turns) -> Turns:
    system = _string("system", fields.get("system", ""))
    if not system.strip() or turns[0] == _turn("system", system):
        return turns
    if turns[0]["role"] == "system":
        raise ValueError('"system" and the first turn give different system prompts')
    return [_turn("system", system), *turns]


def _listed(name: str, value: Any) -> list[Any]:
    """Table exports keep nested lists as JSON inside a string."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f'"{name}" holds invalid JSON: {error}') from error
    if not isinstance(value, list):
        raise ValueError(f'"{name}" must be a list, not {json.dumps(value)[:40]}')
    return value


def _tools(fields: dict[str, Any]) -> list[Any] | None:
    return _listed("tools", fields.get("tools") or []) or None


def _turns(name: str, value: Any) -> Turns:
    turns = []
    for number, item in enumerate(_listed(name, value), 1):
        try:
            turns.append(_parse_turn(item))
        except ValueError as error:
            raise ValueError(f'turn {number} of "{name}": {error}') from error
    if not turns:
        raise ValueError(f'"{name}" is empty')
    return turns


def _parse_turn(item: Any) -> dict[str, Any]:
    """Other keys, such as tool calls, stay for the chat template."""
    fields = _fields(item) if isinstance(item, dict) else {}
    speaker, body = _first(fields, ("role", "from")), _first(fields, ("content", "value", "text"))
    if not speaker or not (body or "tool_calls" in fields):
        raise ValueError('a turn needs "role" and "content", or "from" and "value"')
    role = _name(_string(speaker, fields.pop(speaker)))
    content = fields.pop(body) if body else ""
    if role not in _ROLES:
        raise ValueError(f'unknown role "{role}"; the roles are {", ".join(_ROLES)}')
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise ValueError("only text parts can be trained on")
        content = "".join(_string("text", part["text"]) for part in content)
    return fields | _turn(_ROLES[role], _string(body or "content", content))


def _string(name: str, value: Any) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be a string, not {json.dumps(value)[:40]}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f'"{name}" holds half of a surrogate pair, {value[error.start]!a}') from error
    return value


def _filled(name: str, value: Any) -> str:
    text = _string(name, value)
    if not text.strip():
        raise ValueError(f'"{name}" is empty')
    return text
