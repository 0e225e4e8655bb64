"""The tokens to which llama.cpp gives a meaning. It knows many by their text, whatever type the file gives them."""

from kt_kernel.checkpoint.gguf._file import GgufFile

# Generation ends at each of these.
_ENDINGS = (
    "<|im_end|>", "<|endoftext|>", "<|return|>", "<|call|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>",
    "<|end_of_text|>", "<|flush|>", "<|calls|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<EOT>", "_<EOT>",
    "[EOT]", "[EOS]", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~[",
)  # fmt: skip
# The parts of a fill-in-the-middle prompt. Where the file names no token for a part, one of these takes its place.
_FILLING = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim\u2581begin\uff5c>", "<PRE>",
                "\u2581<PRE>", "<|code_prefix|>", "<|prefix|>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim\u2581hole\uff5c>", "<SUF>",
                "\u2581<SUF>", "<|code_suffix|>", "<|suffix|>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim\u2581end\uff5c>", "<MID>",
                "\u2581<MID>", "<|code_middle|>", "<|middle|>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip
_FORMER_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
# These mark the channels of gpt-oss.
_CHANNEL_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


class Vocabulary:
    """Of the first `size` tokens, or of all."""

    def __init__(self, file: GgufFile, size: int | None = None) -> None:
        self._file = file
        tokens = file.get("tokenizer.ggml.tokens", list, [], of=str)[:size]
        self._size = len(tokens) if size is None else size
        self._numbers = {token: number for number, token in enumerate(tokens)}

    def named(self, role: str) -> int | None:
        """The token that the file names for a role such as "bos"."""
        number = self._file.get(f"tokenizer.ggml.{role}_token_id", int, None)
        return number if number is not None and 0 <= number < self._size else None

    def _present(self, *texts: str) -> list[int]:
        return [self._numbers[text] for text in texts if text in self._numbers]

    def _guessed(self, role: str) -> list[int]:
        is_named = any(self.named(key) is not None for key in (role, _FORMER_KEYS.get(role, role)))
        return [] if is_named else self._present(*_FILLING[role])[:1]

    def _ending_by_text(self) -> list[int]:
        """Gemma's `</s>` is a tag of HTML."""
        has_html = "<|tool_response>" in self._numbers
        return self._present(*(text for text in _ENDINGS if not (has_html and text == "</s>")))

    def endings(self) -> list[int]:
        """Every token at which generation stops, beginning with those that the file names."""
        listed = self._file.get("tokenizer.ggml.eos_token_ids", list, [], of=int)  # Ollama writes this.
        found = [*map(self.named, ("eos", "eot", "eom")), *listed, *self._ending_by_text()]
        for role in ("fim_pad", "fim_rep", "fim_sep"):
            found += [self.named(role), *self._guessed(role)]
        # Where a turn has channels, `<|end|>` only closes one of them.
        has_channels = self._present("<|call|>", "<|calls|>") and self._present("<|return|>", "<|flush|>")
        passed = self._present("<|end|>") if has_channels else []
        return [end for end in dict.fromkeys(found) if end is not None and 0 <= end < self._size and end not in passed]

    def controls(self) -> list[int]:
        """The tokens that are never cut, even if the file gives them the normal type."""
        filling = [number for role in _FILLING for number in self._guessed(role)]
        return [*self._ending_by_text(), *filling, *self._present(*_CHANNEL_MARKS)]
