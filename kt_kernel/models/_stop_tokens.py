"""The stop tokens of a tuned model, in the places where transformers, servers and llama.cpp's converter read them."""

from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME


def token_ids(*values: int | list[int] | None) -> list[int]:
    """Of several `eos_token_id` settings, in order and each once."""
    listed = (value if isinstance(value, list) else [value] for value in values)
    return list(dict.fromkeys(id for ids in listed for id in ids if id is not None))


def led_by(first: int, setting: int | list[int] | None) -> int | list[int]:
    """A config's `eos_token_id`. One number stays one, since some configs and llama.cpp's converter take no list."""
    return token_ids(first, setting) if isinstance(setting, list) else first


def save_generation_config(config: Any, folder: Path) -> None:
    """Its own `save_pretrained` refuses settings that published models have, such as a temperature without sampling."""
    config.to_json_file(folder / GENERATION_CONFIG_NAME)


def add_stop_tokens(model: Any, tokenizer: Any, stops: list[int]) -> None:
    """The first of `stops` ends an answer. If that is new to the model it becomes the end token, as in a chat model."""
    own = token_ids(model.generation_config.eos_token_id, tokenizer.eos_token_id)
    is_new = bool(stops) and stops[0] not in own
    model.generation_config.eos_token_id = token_ids(stops[:is_new], own, stops) or None
    if is_new:
        config = model.config.get_text_config(decoder=True)
        config.eos_token_id = led_by(stops[0], getattr(config, "eos_token_id", None))
        if "eos_token" not in str(tokenizer.chat_template):  # Or the template would print another text than it did.
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
