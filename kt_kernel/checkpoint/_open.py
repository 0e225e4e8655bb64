"""The one place that tells the kinds of checkpoint apart."""

import os
import re
from collections.abc import Sequence

from kt_kernel.checkpoint._checkpoint import Checkpoint, StoredModel
from kt_kernel.checkpoint._experts import find_blocks, stored_experts
from kt_kernel.checkpoint._gguf import GgufCheckpoint
from kt_kernel.checkpoint._hub import Hub, pinned, require_file
from kt_kernel.checkpoint._hub_names import gguf_by_name
from kt_kernel.checkpoint._safetensors import SafetensorsCheckpoint
from kt_kernel.checkpoint.gguf._file import part_names
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import PackedExperts

Name = str | os.PathLike[str]


def open_checkpoint(name: Name, hub: Hub | None = None, gguf_file: Name | None = None) -> Checkpoint:
    """A folder, a file, or either on the Hub. A GGUF file there is downloaded at once, and then named by its path."""
    name, hub = os.fspath(name), hub or {}
    if not gguf_file and (parts := gguf_by_name(name)):
        name, gguf_file = parts
    if gguf_file:
        if os.path.isfile(name):
            raise ValueError(f"{name} is a file itself, so it takes no gguf_file")
        files = part_names(os.fspath(gguf_file))
        at_commit = pinned(name, files[0], hub)
        name, *_ = [str(require_file(name, file, at_commit)) for file in files]
    if os.path.isfile(name) or (name.lower().endswith(".gguf") and not os.path.isdir(name)):  # Ollama's have no suffix.
        return GgufCheckpoint(os.path.abspath(name), hub)
    return SafetensorsCheckpoint(name, hub)


def open_local(path: Name) -> StoredModel:
    """A safetensors checkpoint on this machine: its folder, or one file."""
    if not os.path.exists(path := os.fspath(path)):
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    folder, file = os.path.split(path) if os.path.isfile(path) else (path, None)
    checkpoint = SafetensorsCheckpoint(folder or ".", {})
    checkpoint.single_file = file or checkpoint.single_file
    return checkpoint.stored()


def load_layer(experts: PackedExperts, path: Name, layer_idx: int, source_of_slot: Sequence[int]) -> None:
    """Fills slot `p` of `experts` with expert `source_of_slot[p]` of one layer of the checkpoint at `path`."""
    stored = open_local(path)
    blocks = find_blocks(stored.tensors, stored.origin)
    found = [block for block in blocks if re.search(rf"(^|\.)layers\.{layer_idx}(\.|$)", block.name)]
    # Beside the decoder there may be a vision tower or a multi-token predictor, with layers of its own.
    found = [block for block in found if not re.search("mtp|vis(ion|ual)|talker", block.name)] or found
    if not found:
        raise ValueError(f"{path} has no routed experts in layer {layer_idx}")
    if len(found) > 1:
        raise ValueError(f"{path} has several layers {layer_idx}: {', '.join(block.name for block in found)}")
    layout = Layout(
        experts.num_experts,
        experts.hidden_size,
        experts.intermediate_size,
        experts.activation,
        experts.has_bias,
        interleaved=stored.settings.get("model_type") == "gpt_oss",
    )
    stored_experts(found[0], layout, source_of_slot, stored.scheme).fill(experts)
