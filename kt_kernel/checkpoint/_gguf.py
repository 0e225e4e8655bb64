"""A GGUF file, seen as the checkpoint that it was converted from."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from kt_kernel.checkpoint._checkpoint import CONFIG_FILE, Checkpoint, Names, StoredModel
from kt_kernel.checkpoint._experts import find_blocks
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._metadata import special_ids
from kt_kernel.checkpoint.gguf._names import layer_of
from kt_kernel.checkpoint.gguf._settings import settings_of
from kt_kernel.checkpoint.gguf._views import GgufScheme, dense_view, expert_tensor, experts_view, prediction_views
from kt_kernel.ops._layout import Layout

# Each key after `general.sampling.`, with its name in a generation config and its type. transformers does not act on
# those from `penalty_last_n` on. They are kept for llama.cpp's converter, which reads them from there.
_SAMPLING = {
    "temp": ("temperature", float), "top_k": ("top_k", int), "top_p": ("top_p", float), "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float), "penalty_last_n": ("penalty_last_n", int),
    "sequence": ("sequence", str), "xtc_probability": ("xtc_probability", float),
    "xtc_threshold": ("xtc_threshold", float), "mirostat": ("mirostat", int), "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
}  # fmt: skip
# What a file may hold beside the model's tensors: Gemma's rotary frequencies, which become a setting, the indexers of
# GLM-5's layers that use an earlier layer's, and the bias with which DeepSeek-V4 routes the tokens of a picture.
_SPARE = {"gemma4": r"rope_freqs\.weight", "glm-dsa": r".*\.indexer\..*", "deepseek4": r".*\.exp_probs_b_vl\.bias"}
# transformers would save Kimi-Linear's dense layer under the name of a MoE block, where no other program looks for it.
_DENSE_AS_MOE = re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)")


def _generation_settings(file: GgufFile) -> dict[str, Any]:
    """The file's sampling settings, and every token at which llama.cpp stops."""
    found = {name: file.get(f"general.sampling.{key}", kind, None) for key, (name, kind) in _SAMPLING.items()}
    sampling = {name: value for name, value in found.items() if value is not None}
    if "top_k" in sampling:
        sampling["top_k"] = max(sampling["top_k"], 0)  # llama.cpp also takes a negative number for no limit.
    if sampling.get("temperature", 1) <= 0:  # This means the likeliest token, which no filter would remove.
        filters = ("temperature", "top_k", "top_p", "min_p")
        sampling = {name: value for name, value in sampling.items() if name not in filters} | {"do_sample": False}
    elif sampling:
        sampling["do_sample"] = True
    return special_ids(file) | sampling


def _require_all_used(file: GgufFile, used: set[str], config: Any) -> None:
    """But for layers that predict further tokens, or that the config was told to leave out, and a replaced head."""
    architecture = file.get("general.architecture", str)
    stated, spare = file.get(f"{architecture}.block_count", int), _SPARE.get(architecture, "")
    for name, tensor in file.tensors.items():
        is_left_out = config.num_hidden_layers <= (layer_of(name) or 0) < stated
        if name not in used and name != "output.weight" and not is_left_out and not re.fullmatch(spare, name):
            raise ValueError(f"{tensor} has no place in transformers' {config.model_type} model")


class GgufCheckpoint(Checkpoint):
    @cached_property
    def gguf(self) -> GgufFile:
        return GgufFile(self.name)

    def read_json(self, file: str, needed: bool = False) -> dict[str, Any] | None:
        reader = {CONFIG_FILE: settings_of, "generation_config.json": _generation_settings}.get(file)
        return reader(self.gguf) if reader else None

    def files(self) -> tuple[Path, set[str]]:
        return self.gguf.path.parent, {path.name for path in self.gguf.paths}

    def stored(self, names: Names, layouts: Mapping[str, Layout], quantisation: object = None) -> StoredModel:
        """The model says which tensors there must be, and each becomes a view of the file's."""
        file, config = self.gguf, names.config
        by_layer: dict[Any, Layout] = {layer_of(module): layout for module, layout in layouts.items()}
        for layer, layout in by_layer.items():  # Wrong sizes end here, before anything grows with them.
            for projection in chain.from_iterable(layout.parameters.values()):
                expert_tensor(file, layer, layout, projection, False)
        shapes = {_DENSE_AS_MOE.sub(".mlp.", name): shape for name, shape in names.shapes(True).items()}
        wanted = {name: StoredTensor(file.path, name, "BF16", shape, 0, 0) for name, shape in shapes.items()}
        views = {}
        for block in find_blocks(wanted, str(file)):
            layer = layer_of(f"{block.name}.")
            if block.name.endswith("shared_mlp") or layer is None:
                continue
            for (expert, role), stored in block.stored.items():
                for one in stored.tensors.values():
                    views[one.name] = experts_view(file, layer, by_layer[layer], one.name, one.shape, expert, role)
        for name, tensor in wanted.items():
            if name not in views and (view := dense_view(file, config, names(name)[0], name, tensor.shape)):
                views[name] = view
        _require_all_used(file, {source.name for view in views.values() for source in view.sources}, config)
        tensors = {**views, **prediction_views(file, config, names.shapes(False), by_layer)}
        return StoredModel(str(file), {}, settings_of(file), tensors, GgufScheme())
