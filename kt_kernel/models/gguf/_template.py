"""The chat template of a GGUF file."""

from transformers import PreTrainedTokenizerBase

from kt_kernel.checkpoint.gguf._file import GgufFile

_SYSTEM, _USER = ({"role": role, "content": "Hello"} for role in ("system", "user"))
# A line break after a block is dropped, and lets the template begin on a line of its own, as it was written.
_ALWAYS = "{% if bos_token %}{{ bos_token }}{% endif %}\nTEMPLATE"
_IF_MISSING = (
    "{% set whole_chat %}\nTEMPLATE{% endset %}"
    "{% if not whole_chat.startswith(bos_token) %}{{ bos_token }}{% endif %}{{ whole_chat }}"
)


def chat_template(file: GgufFile) -> str | dict[str, str] | None:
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


def begin_chats_with_bos(tokenizer: PreTrainedTokenizerBase) -> None:
    """If the tokenizer begins a text with BOS, its templates then print that once.

    llama.cpp adds BOS to a chat as to any text, unless the template has printed it. transformers adds none to a chat.
    """
    if not (templates := tokenizer.chat_template) or tokenizer("").input_ids[:1] != [tokenizer.bos_token_id]:
        return
    if isinstance(templates, dict):
        tokenizer.chat_template = {name: _with_bos(tokenizer, template) for name, template in templates.items()}
    else:
        tokenizer.chat_template = _with_bos(tokenizer, templates)
