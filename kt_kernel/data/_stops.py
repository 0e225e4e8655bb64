"""Where a chat template has a model stop. It is found by rendering a few short chats."""

import re

from kt_kernel.data._chat import ASK, CALLING, MARK, RESULT, Template, reasoned
from kt_kernel.data._tokens import Tokenizer
from kt_kernel.data._turns import Fields, Turns, turn

_NEXT = MARK[::-1]
_ANSWER = turn("assistant", MARK)
_TAG = re.compile(r"\s*(<[^<>\s]+>|\[/?[A-Z_]+\])")
# A template for tool use may refuse a chat without tools.
_TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}},
}


class Stops:
    """`ids` are the tokens that end an assistant's turn, beginning with that of a last answer.

    `tags` are the texts that directly follow an answer's words. They need not be single tokens.
    """

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        added = tokenizer.added_tokens_decoder
        self._controls = {token.content: id for id, token in added.items() if token.content.strip()}
        self._tools = None if template.attempt([ASK, _ANSWER]) else [_TOOL]
        self._surplus = self._standing_prompt()
        closing, between = self._around([ASK, _ANSWER], turn("user", _NEXT))
        self.tags = {text for part in (closing, between) if (found := _TAG.match(part)) for text in found.group(0, 1)}
        # A token that also ends the reasoning, as gpt-oss's <|end|> does, cannot end the turn.
        self._inner = self._render([ASK, reasoned(MARK, _NEXT)]).partition(MARK)[2].partition(_NEXT)[0]
        self._missing = {"answer": self._lack_of_answer(closing, between)}
        endings = [closing + self._missing["answer"], self._shared_closing(closing, between)]
        call, result = self._around([ASK, template.fitted(CALLING)], RESULT | {"content": _NEXT})
        self._missing["call"] = self._lack_of_call(call, result, closing, self._last_stop(endings[0]))
        endings.append(call + self._missing["call"] if call else "")
        self._texts = tuple(stop for stop in dict.fromkeys(map(self._last_stop, endings)) if stop)
        self.ids = [self._controls[stop] for stop in self._texts]

    def _render(self, turns: Turns, is_prompt: bool = False) -> str:
        return self._template.attempt(turns, self._tools, is_prompt)

    def _first_control(self, text: str, but: str | None = None) -> str:
        found = [(text.find(one), -len(one), one) for one in self._controls if one in text and one != but]
        return min(found)[2] if found else ""

    def _standing_prompt(self) -> str:
        """Some templates end every chat by opening another turn, asked for or not."""
        before, _, after = self._render([turn("user", MARK)]).partition(MARK)
        opener = self._first_control(before, but=self._tokenizer.bos_token)
        prompt = after[after.index(opener) :] if opener and opener in after else ""
        return prompt if prompt.strip() != opener and self._render([ASK, _ANSWER]).endswith(prompt) else ""

    def _around(self, turns: Turns, following: Fields) -> tuple[str, str]:
        """What follows the mark when the chat ends there, and when it goes on."""
        ended = self._render(turns).partition(MARK)[2].removesuffix(self._surplus)
        return ended, self._render([*turns, following], is_prompt=True).partition(MARK)[2].partition(_NEXT)[0]

    def _last_stop(self, text: str) -> str:
        stops = (one for one in self._controls if text.rstrip().endswith(one) and one not in self._inner)
        return max(stops, key=len, default="")

    def _leading_stop(self, text: str) -> str:
        """With the white space before it."""
        stop = self._first_control(text)
        before = text.partition(stop)[0] if stop else text
        return before + stop if stop and not before.strip() and stop not in self._inner else ""

    def _shared_closing(self, closing: str, between: str) -> str:
        """That of an earlier answer. OLMo 3's differs from the last one's, and Phi-3's is only its beginning."""
        return closing if between.startswith(closing) else self._leading_stop(between)

    def _lack_of_answer(self, closing: str, between: str) -> str:
        """GLM's model stops by opening the user's turn. Where no one token ends a turn, the tokenizer's end does."""
        if self._last_stop(closing):
            return ""
        following = between.removeprefix(closing)
        if not closing.strip() and (stop := self._leading_stop(following)):
            return stop
        space = "" if closing else following[: len(following) - len(following.lstrip())]
        return space + (self._tokenizer.eos_token or "")

    def _lack_of_call(self, call: str, result: str, closing: str, stop: str) -> str:
        if stop and call.rstrip().endswith(stop):
            return ""
        if closing.strip():  # The template closes its turns, and may have a token of its own for this one.
            return (self._missing["answer"] or stop) if call.endswith(closing) or not self._last_stop(call) else ""
        # The ids of calls may lie between, which some templates print only for an earlier turn.
        following = result.removeprefix(call) if result.startswith(call) else self._missing["answer"]
        return self._leading_stop(following) or ("" if self._last_stop(call) else self._missing["answer"])

    def ended(self, text: str, last: Fields) -> str:
        """A rendered chat, made to end where a model stops after the turn `last`."""
        if last["role"] != "assistant":
            return text
        if (text := text.removesuffix(self._surplus)).rstrip().endswith(self._texts):
            return text
        return text + self._missing["call" if "tool_calls" in last else "answer"]
