from tiny_models import randomise, tiny_config, write_tiny_checkpoint
from transformers import AutoModelForImageTextToText


def write_published(folder, family, **sizes):
    """Like `write_tiny_checkpoint`, but Qwen3.5 has its vision tower and its prefix `model.language_model`."""
    if family != "qwen3_5_moe":
        return write_tiny_checkpoint(folder, family, **sizes)
    randomise(AutoModelForImageTextToText.from_config(tiny_config(family, **sizes))).save_pretrained(folder)
    return folder
