"""Reads all of a record that bears on what it teaches, or refuses it."""

from dataclasses import replace
from typing import Any

from kt_kernel.data._dialects import PAIR_KEYS, add_turns, as_pair
from kt_kernel.data._keys import ANSWERS, FIELDS, SIDES, TURNS
from kt_kernel.data._limits import Place
from kt_kernel.data._meaning import MEDIA, VERDICTS, refusal, require_good_answer, require_no_media
from kt_kernel.data._records import Layouts, Record, history_of
from kt_kernel.data._requests import PARTS, QUESTIONS, SYSTEMS, after_system, holds, request, with_request
from kt_kernel.data._settings import DataSettings
from kt_kernel.data._tokens import shared_length
from kt_kernel.data._turns import Fields, Turns, first_of, listed, string, turn


def layouts_for(settings: DataSettings) -> Layouts:
    return (WholeLayouts if settings.rules >= 3 else Layouts)(settings)


def _without(fields: Fields, *keys: str) -> Fields:
    return {key: value for key, value in fields.items() if key not in keys}


def _texts(fields: Fields, keys: tuple[str, ...]) -> dict[str, str]:
    found = {key: str(fields[key]) for key in keys if type(fields.get(key)) in (str, int)}
    return {key: text for key, text in found.items() if text.strip()}


def _said(turns: Turns) -> list[tuple[str, str]]:
    return [(one["role"], one["content"].strip()) for one in turns]


def _require_one_answer(fields: Fields) -> None:
    """A short answer may stand beside the long one that ends in it."""
    answers = _texts(fields, ANSWERS)
    first = next(iter(answers), "")
    if other := next((key for key, text in answers.items() if not holds(answers[first], text)), None):
        raise ValueError(
            f'"{first}" and "{other}" are different answers; choose one, as with --columns {other}={other}'
        )


def _require_text_alone(fields: Fields, text: str) -> None:
    for key, part in _texts(fields, (*ANSWERS, *QUESTIONS, "prompt", "input")).items():
        if not holds(text, part):
            role = "instruction" if key in ANSWERS else "output"
            raise refusal(key, f'"text" would be learned without "{key}"; --columns {role}=text makes it the {role}')


class WholeLayouts(Layouts):
    """Gathers a record's keys into those that `Layouts` reads."""

    _known = frozenset({*FIELDS, *PARTS, *SYSTEMS, *PAIR_KEYS, *MEDIA, *VERDICTS} - {"ignore"})
    _questions = (*QUESTIONS, "prompt")

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        if self._columns.keys() & {"prompt", "text"}:  # By itself, an input is a request too.
            self._replaced.add("input")

    def _add_turn(self, turns: Turns, item: Any) -> None:
        add_turns(turns, item)

    def _record(self, place: Place, fields: Fields) -> Record | None:
        require_no_media(fields, is_record=True)
        given, fields = fields, self._with_plain_keys(self._with_one_chat(fields))
        if self._has_turns(fields):
            record = super()._record(place, _without(fields, *PARTS))
            record = record and self._completed(record, fields)
        elif self.pairs or first_of(fields, ANSWERS):
            record = super()._record(place, self._with_one_request(fields))
        else:
            record = super()._record(place, fields)
        if record is None or self.pairs:
            return record and replace(record, tools=self._tools(fields))
        if given.get("chosen") and any(given.get(key) == given["chosen"] for key in TURNS):
            self.unread["rejected"] = None  # The chat is the pair's good side, given again to be learned alone.
        elif key := next((key for key in ("rejected", *PAIR_KEYS) if given.get(key)), None):
            raise refusal(key, f'"{key}" would be dropped: pairs need --dpo')
        if record.kind == "text":
            _require_text_alone(fields, str(record.target))
            return record
        require_good_answer(fields)
        if not first_of(fields, TURNS):
            _require_one_answer(fields)
        return replace(record, tools=self._tools(fields))

    def _with_one_chat(self, fields: Fields) -> Fields:
        """Converted data sets keep their chat in both layouts, and merged ones leave one of the two empty."""
        keys = [key for key in TURNS if key in fields]
        if len(keys) < 2:
            return fields
        chats = {key: self._turns(key, fields[key]) for key in keys if fields[key] not in ("", "[]", [])}
        first, *others = chats or keys[:1]
        for other in others:
            if _said(chats[other]) not in (_said(chats[first]), _said(chats[first][after_system(chats[first]) :])):
                raise refusal(other, f'"{first}" and "{other}" are different chats')
        return _without(fields, *TURNS) | {first: fields[first]}

    def _with_plain_keys(self, fields: Fields) -> Fields:
        if self.pairs:
            fields = as_pair(fields, first_of(fields, TURNS), first_of(fields, ANSWERS))
        if systems := [string(key, fields[key]) for key in SYSTEMS if key in fields]:
            fields = fields | {"system": "\n\n".join(dict.fromkeys(text for text in systems if text.strip()))}
        value = fields.get("input")
        if "prompt" not in fields and isinstance(value, list) and any(isinstance(item, dict) for item in value):
            fields = _without(fields, "input") | {"prompt": value}
        key = first_of(fields, TURNS)
        is_answered = key and not self.pairs and first_of(fields, ANSWERS)
        if key and is_answered and self._turns(key, fields[key])[-1]["role"] != "assistant":
            return _without(fields, *TURNS) | {"prompt": listed(key, fields[key])}
        is_continued = key and not self.pairs and isinstance(fields.get("prompt"), list)
        if key and is_continued and self._turns(key, fields[key])[0]["role"] == "assistant":
            return _without(fields, *TURNS) | {"completion": listed(key, fields[key])}
        return fields

    def _has_turns(self, fields: Fields) -> bool:
        """Whether the request is among turns."""
        chosen, rejected = (fields.get(side) for side in SIDES)
        are_chats = self.pairs and isinstance(chosen, list) and isinstance(rejected, list)
        is_shared = are_chats and shared_length(fields["chosen"][:-1], fields["rejected"][:-1])
        return bool(is_shared or first_of(fields, TURNS) or isinstance(fields.get("prompt"), list))

    def _with_one_request(self, fields: Fields) -> Fields:
        if not (key := first_of(fields, (*QUESTIONS, "prompt", "input"))):
            return fields
        asked = request(fields, [*_texts(fields, (*ANSWERS, "chosen")).values()])
        key = key if key in FIELDS else "instruction"
        if key == "prompt" and (history_of(fields) or self._tools(fields)):
            return _without(fields, *PARTS) | {key: [*history_of(fields), turn("user", asked)]}
        return _without(fields, *PARTS, "prompt") | {key: asked}

    def _completed(self, record: Record, fields: Fields) -> Record:
        """With the history, and the parts of the request that lie outside the turns."""
        turns = record.prompt or record.target
        if isinstance(turns, str) or record.kind == "text":
            return record
        turns = with_request(fields, turns)
        turns = [*turns[: after_system(turns)], *history_of(fields), *turns[after_system(turns) :]]
        return replace(record, prompt=turns) if record.prompt else replace(record, target=turns)

    def suffice(self, columns: list[str]) -> bool:
        return super().suffice([*columns, *(SIDES if self.pairs and {*PAIR_KEYS} & {*columns} else ())])
