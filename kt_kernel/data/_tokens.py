"""Tokenises a text of any length in pieces, to the ids that it gives whole. A tokenizer needs 300 bytes a character."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:  # Bad records are refused before transformers is imported.
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

_PIECE, _CONTEXT, _TRIES = 2**14, 256, 64


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class Encoder:
    """`lead` is what the tokenizer puts before a plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        bare, whole = self._encode("a"), tokenizer("a")["input_ids"]
        start = whole.index(bare[0])
        self.lead, self._trail = whole[:start], whole[start + len(bare) :]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _boundary(self, text: str, near: int) -> tuple[int, int]:
        """A place that no token crosses, by preference before a space, and how much context shows that."""
        space = text.rfind(" ", near - _PIECE // 2, near)
        for place in ([space] if space > 0 else []) + list(range(near, near - _TRIES, -1)):
            before = self._encode(text[place - _CONTEXT : place])
            if self._encode(text[place - _CONTEXT : place + _CONTEXT])[: len(before)] == before:
                return place, _CONTEXT
        return near, 0

    def _pieces(self, chunks: Iterable[str]) -> Iterator[list[int]]:
        text, start, context = "", 0, 0

        def piece(end: int) -> list[int]:
            known = len(self._encode(text[start - context : start])) if context else 0
            return self._encode(text[start - context : end])[known:]

        for chunk in chunks:
            text, start = text[start - context :] + chunk, context
            while len(text) - start > _PIECE + _CONTEXT:
                end, next_context = self._boundary(text, start + _PIECE)
                yield piece(end)
                start, context = end, next_context
        yield piece(len(text))

    def first(self, text: str, count: int) -> list[int]:
        """Without special tokens. The rest of the text is not read."""
        return list(islice(chain.from_iterable(self._pieces([text])), count))

    def document(self, chunks: Iterable[str]) -> Iterator[int]:
        """With the tokenizer's special tokens, and always with its end token."""
        last = None
        for piece in chain([self.lead], self._pieces(chunks), [self._trail]):
            yield from piece
            last = piece[-1] if piece else last
        if self._tokenizer.eos_token_id not in (None, last):
            yield self._tokenizer.eos_token_id
