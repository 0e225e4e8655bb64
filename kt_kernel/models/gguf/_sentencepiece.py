"""A tokenizer that saves a `tokenizer.model` too.

llama.cpp merges SentencePiece's pieces by their scores, which `tokenizer.json` has no place for. Without this file, its
converter would give all pieces one score, and the converted model would cut text differently.
"""

import json
import os
import struct
from pathlib import Path
from typing import Any

from gguf import TokenType
from transformers import PreTrainedTokenizerFast


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(fields: dict[int, int | float | bytes]) -> bytes:
    """Protocol Buffers' encoding of these fields, by their numbers."""
    encoded = b""
    for number, value in fields.items():
        if isinstance(value, bytes):
            encoded += _varint(number << 3 | 2) + _varint(len(value)) + value
        elif isinstance(value, float):
            encoded += _varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            encoded += _varint(number << 3) + _varint(value)
    return encoded


class SentencePieceTokenizer(PreTrainedTokenizerFast):
    pieces: list[tuple[str, float, int]]  # the text, the score and the type of each of the file's tokens
    adds_space: bool

    def _model(self) -> bytes:
        """A `ModelProto` of SentencePiece, whose types have the numbers of GGUF's. It needs one unknown token."""
        unknown, pieces = self.unk_token_id or 0, []
        for number, (text, score, kind) in enumerate(self.pieces):
            kind = TokenType.UNKNOWN if number == unknown else TokenType.CONTROL if kind == TokenType.UNKNOWN else kind
            pieces.append(_message({1: _message({1: text.encode(), 2: score, 3: kind})}))
        # Field 3 is the kind of model, BPE, and field 35 whether it falls back on bytes.
        trainer = _message({3: 2, 35: any(kind == TokenType.BYTE for *_, kind in self.pieces)})
        # Field 3 is whether a text gets a space in front, and field 4 whether runs of spaces collapse.
        normaliser = _message({1: b"identity", 3: self.adds_space, 4: False})
        return b"".join(pieces) + _message({2: trainer, 3: normaliser})

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *arguments: Any, **options: Any
    ) -> tuple[str, ...]:
        saved = super().save_pretrained(save_directory, *arguments, **options)
        config = Path(saved[0])
        model = config.with_name(config.name.replace("tokenizer_config.json", "tokenizer.model"))
        model.write_bytes(self._model())
        added = {number: token.__getstate__() for number, token in self.added_tokens_decoder.items()}
        # The converter takes the last two from here. The class must be one that loads without this package.
        own: dict[str, Any] = {"tokenizer_class": PreTrainedTokenizerFast.__name__, "added_tokens_decoder": added}
        own |= {} if self.adds_space else {"add_prefix_space": False}
        config.write_text(json.dumps(json.loads(config.read_bytes()) | own, indent=2) + "\n")
        return *saved, str(model)
