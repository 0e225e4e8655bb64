"""The fields and chat turns of a record, checked and brought to one form."""

import json
from typing import Any

from kt_kernel.data._limits import TOO_DEEP, within_limits

Fields = dict[str, Any]
Turns = list[Fields]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    "human": "user",
    "observation": "tool",
}
SPEAKERS, BODIES = ("role", "from"), ("content", "value", "text")
# What Axolotl and ms-swift have in place of OpenAI's "weight".
SWITCHES = ("train", "training", "loss")


def plain_name(key: str) -> str:
    return key.strip().lower()


def fields_of(value: Fields) -> Fields:
    """Without nulls, which exports of mixed tables put in every unused column."""
    fields: Fields = {}
    for key, item in value.items():
        if item is not None and fields.setdefault(plain_name(key), item) is not item:
            raise ValueError(f'the key "{plain_name(key)}" appears twice, in different spellings')
    return fields


def first_of(fields: Fields, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in fields), None)


def shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]


def string(name: str, value: object) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be a string, not {shown(value)}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f'"{name}" holds half of a surrogate pair, {value[error.start]!a}') from error
    return value


def filled(name: str, value: object) -> str:
    text = string(name, value)
    if not text.strip():
        raise ValueError(f'"{name}" is empty')
    return text


def _nested(name: str, value: object, kind: type, opener: str) -> Any:
    """Tables keep lists as JSON inside a string, and OpenAI's files keep a call's arguments so."""
    if isinstance(value, str) and value.lstrip().startswith(opener):
        try:
            value = within_limits(json.loads(value))
        except json.JSONDecodeError as error:
            raise ValueError(f'"{name}" holds invalid JSON: {error}') from error
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
    if not isinstance(value, kind):
        raise ValueError(f'"{name}" must be {"a list" if kind is list else "an object"}, not {shown(value)}')
    return value


def listed(name: str, value: object) -> list[Any]:
    return _nested(name, value, list, "[")


def _object(name: str, value: object) -> Fields:
    return _nested(name, value, dict, "{")


def turn(role: str, content: str) -> Fields:
    return {"role": role, "content": content}


def has_answer(turn: Fields) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"].strip() or "tool_calls" in turn)


def plain_turn(item: object) -> Fields:
    """Other keys stay for the chat template."""
    fields = fields_of(item) if isinstance(item, dict) else {}
    speaker, body = first_of(fields, SPEAKERS), first_of(fields, BODIES)
    if not speaker or not (body or "tool_calls" in fields):
        raise ValueError('a turn needs "role" and "content", or "from" and "value"')
    role = plain_name(string(speaker, fields.pop(speaker)))
    content = fields.pop(body) if body else ""
    if role not in _ROLES:
        raise ValueError(f'unknown role "{role}"; the roles are {", ".join(_ROLES)}')
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise ValueError("only text parts can be trained on")
        content = "".join(string("text", part["text"]) for part in content)
    return fields | turn(_ROLES[role], string(body or "content", content))


def _call(value: object) -> Fields:
    call = _object("tool_calls", value)
    function = _object("function", call.get("function", call))
    name, arguments = filled("name", function.get("name", "")), _object("arguments", function.get("arguments") or {})
    rest = {key: item for key, item in call.items() if key not in ("name", "arguments")}
    return rest | {"type": call.get("type") or "function", "function": {"name": name, "arguments": arguments}}


def full_turn(item: object) -> Fields:
    """A plain turn whose "tool_calls" are in transformers' form, and whose "weight" is 0 if it is not learned."""
    fields = fields_of(item) if isinstance(item, dict) else {}
    speaker, body = first_of(fields, SPEAKERS), first_of(fields, BODIES)
    if speaker and fields[speaker] == "function":
        fields[speaker] = "tool"
    if speaker and body and fields[speaker] == "function_call":  # ShareGPT's
        fields |= {speaker: "assistant", "function_call": fields.pop(body)}
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if isinstance(calls, dict) or (isinstance(calls, str) and calls.lstrip().startswith("{")):
        calls = [calls]
    if calls:
        fields["tool_calls"] = [_call(call) for call in listed("tool_calls", calls)]
    if fields.get("weight", 1) not in (0, 1, "0", "1"):
        raise ValueError(f'"weight" must be 0 or 1, not {shown(fields["weight"])}')
    if fields.get("weight") == "0" or any(fields.get(name) is False for name in SWITCHES):
        fields["weight"] = 0
    return plain_turn(fields)


def tool(entry: object) -> Fields:
    """It keeps its form, which the template prints. Only a schema inside a string is decoded."""
    entry = _object("tools", entry)
    if isinstance(entry.get("function"), dict | str):
        return entry | {"function": tool(entry["function"])}
    if isinstance(schema := entry.get("parameters"), str):
        return entry | {"parameters": _object("parameters", schema or {})}
    return entry
