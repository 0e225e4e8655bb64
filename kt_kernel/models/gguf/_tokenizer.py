"""The tokenizer and the chat template of a GGUF file. Text is cut as llama.cpp cuts it."""

import os
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._vocabulary import Vocabulary
from kt_kernel.models.gguf._sentencepiece import SentencePieceTokenizer

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _by_words(digits: int, marks: str = "") -> list[str]:
    others = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return [rf"{_CONTRACTION}|{_LEAD}[\p{{L}}{marks}]+|\p{{N}}{{1,{digits}}}|{others}|{_SPACES}"]


def _by_case(digits: int, ending: str, closers: str, within: str = "") -> str:
    upper, lower = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}{within}]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{closers}]*|{_SPACES}"


# For each `tokenizer.ggml.pre`, the patterns that cut text in turn.
_PATTERNS = {
    "qwen2": _by_words(1),
    "qwen35": _by_words(1, r"\p{M}"),
    **dict.fromkeys(("glm4", "glm5", "chatglm-bpe", "llama-bpe", "dbrx"), _by_words(3)),
    **dict.fromkeys(("gpt-2", "olmo"), (_GPT2,)),
    **dict.fromkeys(("refact", "starcoder"), (r"\p{N}", _GPT2)),
    "gpt-4o": [_by_case(3, f"{_CONTRACTION}?", r"\r\n/")],
    **dict.fromkeys(("tekken", "pixtral"), (_by_case(1, "", r"\r\n/"),)),
    "kimi-k2": [r"\p{Han}+|" + _by_case(3, f"{_CONTRACTION}?", r"\r\n", r"&&[^\p{Han}]")],
    **dict.fromkeys(("deepseek-v3", "joyai-llm"), _DEEPSEEK_V3),
    "deepseek-llm": [
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + "\u10c7-\u10ff\U0001d400-\U0001d7ff]]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        "[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}+",
    ],
}
_PREFERS_WHOLE_TOKENS = ("llama-bpe", "tekken", "pixtral", "glm4", "glm5")
_BEGINS_WITH_BOS = ("llama-bpe", "tekken", "pixtral")
_SPECIAL_NAMES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPACE = "\u2581"

_SYSTEM, _USER = ({"role": role, "content": "Hello"} for role in ("system", "user"))
# A line break after a block is dropped, and lets the template begin on a line of its own, as it was written.
_ALWAYS = "{% if bos_token %}{{ bos_token }}{% endif %}\nTEMPLATE"
_IF_MISSING = (
    "{% set whole_chat %}\nTEMPLATE{% endset %}"
    "{% if not whole_chat.startswith(bos_token) %}{{ bos_token }}{% endif %}{{ whole_chat }}"
)


def _for_each_token(file: GgufFile, key: str, of: type, tokens: list[str]) -> list[Any]:
    values = file.get(f"tokenizer.ggml.{key}", list, of=of)
    if len(values) != len(tokens):
        raise ValueError(f"{file} has {len(tokens):,} tokens, and {len(values):,} entries in tokenizer.ggml.{key}")
    return values


def _merges(file: GgufFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in file.get("tokenizer.ggml.merges", list, of=str)]
    for left, right in merges:
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise ValueError(f"{file} merges {left!r} and {right!r}, but its vocabulary lacks one or their sum")
    return merges


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    if (kind := file.get("tokenizer.ggml.pre", str)) not in _PATTERNS:
        raise ValueError(f"{file} has the pre-tokenizer {kind!r}, and only these are known: {', '.join(_PATTERNS)}")
    tokenizer = Tokenizer(
        models.BPE(vocabulary, _merges(file, vocabulary), ignore_merges=kind in _PREFERS_WHOLE_TOKENS)
    )
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[kind]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _gemma(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    """It has SentencePiece's pieces and a list of merges. The text is cut only around line breaks."""
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(file, vocabulary), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _adds_space(file: GgufFile) -> bool:
    return file.get("tokenizer.ggml.add_space_prefix", bool, True)


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int], tokens: list[str], types: list[int]) -> Tokenizer:
    """The file has no merges: any two pieces that make a third merge, those of the best score first."""
    scores = _for_each_token(file, "scores", float, tokens)
    pieces = {token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL}
    cuts = [(token[:at], token[at:]) for token in tokens if token in pieces for at in range(1, len(token))]
    merges = [(left, right) for left, right in cuts if left in pieces and right in pieces]
    # llama.cpp breaks a tie in favour of the leftmost pair, so a run of spaces grows from its start.
    merges.sort(key=lambda pair: (-scores[vocabulary[pair[0] + pair[1]]], -len(pair[0]) * (not pair[0].strip(_SPACE))))
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = _adds_space(file)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(" ")] * prefix, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefix))]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _special_tokens(file: GgufFile, tokens: list[str]) -> dict[str, str]:
    special = {}
    for name, key in _SPECIAL_NAMES.items():
        if (number := file.get(f"tokenizer.ggml.{key}_token_id", int, None)) is not None:
            if not 0 <= number < len(tokens):
                raise ValueError(f"{file} has {len(tokens):,} tokens, and tokenizer.ggml.{key}_token_id is {number:,}")
            special[name] = tokens[number]
    return special


def _whole_tokens(file: GgufFile, tokens: list[str], types: list[int], rules: int) -> list[AddedToken]:
    controls = set(Vocabulary(file).controls() if rules >= 3 else ())
    # A byte-level tokenizer has no normaliser, but llama.cpp's converter decodes the letters of a token as bytes unless
    # it is marked as normalised. That would ruin the accented letters that DeepSeek adds as tokens.
    as_it_is = rules >= 3 and file.get("tokenizer.ggml.model", str) == "gpt2"
    added = []
    for number, (token, kind) in enumerate(zip(tokens, types, strict=True)):
        if kind == TokenType.USER_DEFINED:
            added.append(AddedToken(token, special=False, normalized=as_it_is and not token.isascii()))
        elif kind in (TokenType.CONTROL, TokenType.UNKNOWN) or number in controls:
            added.append(AddedToken(token, special=True, normalized=False))
    return added


def _add_ends(file: GgufFile, tokenizer: Tokenizer, special: dict[str, str], usually_bos: bool) -> None:
    """llama.cpp's converter reads from the post-processor whether BOS and EOS are added. It goes by their text."""

    def added(end: str, usually: bool) -> list[str]:
        # Early files of Gemma 4 wrongly ask for no BOS, and llama.cpp overrules them.
        is_forced = end == "bos" and file.get("tokenizer.ggml.model", str) == "gemma4"
        is_added = is_forced or file.get(f"tokenizer.ggml.add_{end}_token", bool, usually)
        return [special[f"{end}_token"]] if is_added and f"{end}_token" in special else []

    first, last = added("bos", usually_bos), added("eos", False)
    if not first + last:
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)  # This adds nothing, and says so.
        return
    # A colon or a dollar sign has a meaning in these templates.
    names = {text: text.replace(":", "_").replace("$", "_") for text in first + last}
    single, second = ([names.get(text, text) for text in (*first, middle, *last)] for middle in ("$A", "$B"))
    known = [{"id": name, "ids": [tokenizer.token_to_id(text)], "tokens": [text]} for text, name in names.items()]
    tokenizer.post_processor = processors.TemplateProcessing(single, single + second, known)


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    usual = file.get("tokenizer.chat_template", str, None)
    names = file.get("tokenizer.chat_templates", list, [], of=str)
    named = {name: file.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return (named | ({"default": usual} if usual else {})) if named else usual


def _prints_bos(tokenizer: PreTrainedTokenizerBase, template: str) -> set[bool]:
    """For chats with and without a system turn, as far as the template takes them."""
    found = set()
    for chat in ([_USER], [_SYSTEM, _USER]):
        try:
            text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
        except Exception:  # A template may raise anything. Whoever uses it gets that error.
            continue
        found.add(str(text).startswith(tokenizer.bos_token))
    return found


def _with_bos(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    if (found := _prints_bos(tokenizer, template)) == {True}:
        return template
    # The second form would hide the places of `{% generation %}` blocks, so it is only for templates that need it.
    before, after = (_ALWAYS if found == {False} else _IF_MISSING).split("TEMPLATE")
    return before + template.removesuffix("\n" * bool(after)) + after


def _begin_chats_with_bos(tokenizer: PreTrainedTokenizerBase) -> None:
    """If the tokenizer begins a text with BOS, its templates then print that once.

    llama.cpp adds BOS to a chat as to any text, unless the template has printed it. transformers adds none to a chat.
    """
    if not (templates := tokenizer.chat_template) or tokenizer("").input_ids[:1] != [tokenizer.bos_token_id]:
        return
    if isinstance(templates, dict):
        tokenizer.chat_template = {name: _with_bos(tokenizer, template) for name, template in templates.items()}
    else:
        tokenizer.chat_template = _with_bos(tokenizer, templates)


def gguf_tokenizer(file: GgufFile, rules: int = 3, template: str | None = None) -> PreTrainedTokenizerFast:
    """`rules` is the version of the rules by which a stored run made its tokens.

    Before version 3, only the file's types keep a token whole, and a chat has BOS only if its template prints it.
    """
    if (kind := file.get("tokenizer.ggml.model", str)) not in ("gpt2", "gemma4", "llama"):
        raise ValueError(f"{file} has a tokenizer of the kind {kind!r}, and only gpt2, gemma4 and llama can be read")
    tokens = file.get("tokenizer.ggml.tokens", list, of=str)
    types = _for_each_token(file, "token_type", int, tokens)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if kind == "llama":
        backend = _sentencepiece(file, vocabulary, tokens, types)
    else:
        backend = (_gemma if kind == "gemma4" else _byte_level)(file, vocabulary)
    backend.add_tokens(_whole_tokens(file, tokens, types, rules))
    special = _special_tokens(file, tokens)
    _add_ends(file, backend, special, kind != "gpt2" or file.get("tokenizer.ggml.pre", str) in _BEGINS_WITH_BOS)

    tokenizer = (SentencePieceTokenizer if kind == "llama" else PreTrainedTokenizerFast)(
        tokenizer_object=backend, chat_template=_chat_template(file), clean_up_tokenization_spaces=False, **special
    )
    # Given a name, the constructor would look for a large vocabulary's config.json, on the Hub if need be.
    tokenizer.name_or_path = str(file)
    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer.pieces = list(zip(tokens, _for_each_token(file, "scores", float, tokens), types, strict=True))
        tokenizer.adds_space = _adds_space(file)
    if template is not None:
        tokenizer.chat_template = template
    if rules >= 3:
        _begin_chats_with_bos(tokenizer)
    return tokenizer


def load_gguf_tokenizer(
    name_or_file: str | os.PathLike[str], gguf_file: str | os.PathLike[str] | None = None, **hub_options: Any
) -> PreTrainedTokenizerFast:
    """The tokenizer and chat template of a GGUF file, which is named as for `from_pretrained`."""
    if (file := open_checkpoint(name_or_file, hub_options, gguf_file).gguf) is None:
        raise FileNotFoundError(f"there is no file {name_or_file}")
    return gguf_tokenizer(file)
