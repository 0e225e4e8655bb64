"""`export_adapter`: an adapter in the layout of the server that will load it."""

import os

from peft import PeftModel

from kt_kernel.export._base import Base
from kt_kernel.export._folders import require_replaceable_folder, write_per_expert, write_sglang, write_vllm
from kt_kernel.export._gguf import write_gguf
from kt_kernel.export._update import Update
from kt_kernel.models._experts import offloaded_modules

_FOLDER_WRITERS = {"per-expert": write_per_expert, "vllm": write_vllm, "sglang": write_sglang}


def export_adapter(
    model: PeftModel | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    layout: str = "per-expert",
    *,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
) -> int:
    """Writes an adapter for an inference server, and returns the rank that the server must allow.

    `model` is a model, whose active adapter is taken, or a saved adapter. That is for the model that it names, or for
    `base` at `revision`, whose weights are not read, but for Gemma 4's scales in GGUF. `layout` is "vllm", "sglang",
    "per-expert", or "gguf", for which `folder` is a file. `save_pretrained` writes the layout for stock PEFT.

    Only an earlier export is replaced. A model's "per-expert" export is a save, and also replaces a saved adapter.
    """
    if layout not in (layouts := ("per-expert", "gguf", "vllm", "sglang")):
        known = ", ".join(map(repr, layouts))
        raise ValueError(f"layout must be one of {known}, not {layout!r}; model.save_pretrained writes PEFT's layout")
    checkpoint = None
    if isinstance(model, str | os.PathLike):
        if os.path.realpath(model) == os.path.realpath(folder):
            raise ValueError(f"the export would replace the adapter in {model}: choose another place")
        source = Base.of(os.fspath(model), base, revision)
        update, checkpoint = Update.of_folder(source.model, os.fspath(model)), source.checkpoint
    elif not isinstance(model, PeftModel) or not offloaded_modules(model):
        raise TypeError(
            "export_adapter takes a saved adapter, or a model from kt_kernel.get_peft_model or load_adapter"
        )
    elif base is not None or revision is not None:
        raise ValueError("base and revision are for a saved adapter: a model has its base already")
    else:
        update = Update.of_model(model)
    if layout == "gguf":
        return write_gguf(update, folder, checkpoint)
    require_replaceable_folder(folder, is_save=layout == "per-expert" and isinstance(model, PeftModel))
    return _FOLDER_WRITERS[layout](update, folder)
