"""A model's small files, with errors that name the model."""

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from kt_kernel.checkpoint._hub import gguf_advice
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.models._configs import blaming_config, read_config, unquantised
from kt_kernel.models._quiet import errors_only
from kt_kernel.models._recognition import meta_model
from kt_kernel.models.gguf._tokenizer import gguf_tokenizer

_OF_TOKENIZER = ("tokenizer_config", "tokenizer", "special_tokens_map", "added_tokens", "vocab")


@errors_only()
def load_config(name: str, revision: str | None = None) -> PreTrainedConfig:
    """Model code that comes with a checkpoint is never run."""
    config = read_config(open_checkpoint(name, {"revision": revision}))[0]
    with blaming_config(name):  # Some settings are found wrong only as the model is built.
        meta_model(unquantised(config)[0], trust_remote_code=False)
    return config


def load_tokenizer(
    name: str,
    revision: str | None = None,
    adapter: str | None = None,
    trust: bool = False,
    rules: int = 3,
    template: str | None = None,
) -> PreTrainedTokenizerBase:
    """The model's, or the one that was saved with `adapter`. Only with `trust` is code of its own run.

    `template` replaces its chat template. For `rules`, see `gguf_tokenizer`.
    """
    source = open_checkpoint(adapter or name, {"revision": None if adapter else revision})
    if source.gguf:
        return gguf_tokenizer(source.gguf, rules, template)
    config = load_config(name, revision)
    try:
        # transformers might put the tokenizer of the model's family in its place, without the files for it.
        has_code = (source.read_json("tokenizer_config.json") or {}).get("auto_map")
        if has_code and not trust and not source.small_file("tokenizer.json"):
            raise ValueError("it is a Python program of the model's own, which runs only with --trust-remote-code")
        with errors_only():
            tokenizer = AutoTokenizer.from_pretrained(source.name, config=config, trust_remote_code=trust, **source.hub)
    except Exception as error:
        for stem in _OF_TOKENIZER:  # transformers does not say which of these is damaged.
            source.read_json(f"{stem}.json")
        raise ValueError(f"cannot read the tokenizer of {source.name}: {error}") from error
    # Without its files, transformers returns a tokenizer that knows only special tokens.
    if not set(tokenizer("a b", add_special_tokens=False)["input_ids"]) - set(tokenizer.all_special_ids):
        raise ValueError(f"{source.name} has no tokenizer files{gguf_advice(source.name, source.hub)}")
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer
