"""The layer with which Qwen3-Next and Qwen3.5 predict further tokens.

transformers leaves it out, but a merged checkpoint keeps it: llama.cpp's converter demands it of these models.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._names import Piece
from kt_kernel.checkpoint.gguf._views import dense_view, experts_view, view_of_pieces
from kt_kernel.ops._layout import Layout

# The published name of each norm, and llama.cpp's.
_NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


def prediction_views(
    file: GgufFile, config: Any, shapes: Mapping[str, Sequence[int]], layouts: Mapping[Any, Layout]
) -> dict[str, StoredTensor]:
    """Under their published names, or none if the file has no such layer.

    `shapes` are those of the model's tensors, and `layouts` those of each layer's experts.
    """
    layer, hidden = config.num_hidden_layers, config.hidden_size
    own = f"blk.{layer}.nextn"
    if config.model_type not in ("qwen3_next", "qwen3_5_moe_text") or f"{own}.eh_proj.weight" not in file.tensors:
        return {}
    views = [view_of_pieces(file, "mtp.fc.weight", (hidden, 2 * hidden), [Piece(f"{own}.eh_proj.weight")])]
    for name, usual in _NORMS.items():
        views.append(
            view_of_pieces(file, f"mtp.{name}.weight", (hidden,), [Piece(f"{own}.{usual}.weight", plus_one=True)])
        )

    # The rest is like the model's layers with full attention.
    like = config.layer_types.index("full_attention")
    for name, shape in shapes.items():
        inner = name.partition(f".layers.{like}.")[2]
        if inner and ".experts." not in inner:
            view = dense_view(file, config, f"layers.{layer}.{inner}", f"mtp.layers.0.{inner}", shape)
            views += [view] if view else []
    layout = layouts[like]
    for expert in range(layout.num_experts):
        for role in ("gate", "up", "down"):
            name = f"mtp.layers.0.mlp.experts.{expert}.{role}_proj.weight"
            shape = (hidden, layout.intermediate_size) if role == "down" else (layout.intermediate_size, hidden)
            views.append(
                experts_view(file, layer, layout, StoredTensor(file.path, name, "BF16", shape, 0, 0), expert, role)
            )
    return {view.name: view for view in views}
