"""How llama.cpp's converter splits, joins and rearranges the values of a model's tensors."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kt_kernel.checkpoint.gguf._names import architecture_of, layer_of, usual_name

# Nemotron-H has no rotary embedding, but its converter treats it as if it had.
_INTERLEAVES_ROTARY_HALVES = ("llama", "granitemoe", "nemotron_h_moe")
_TILES_VALUE_HEADS = ("qwen35moe", "qwen4exp")
_QWEN_HYBRIDS = ("qwen3next", *_TILES_VALUE_HEADS)


@dataclass(frozen=True)
class Piece:
    """The file's tensor `name`, made from a tensor of the model by these steps, in order."""

    name: str
    rows: Tensor | None = None  # row i is the model's row `rows[i]`
    columns: Tensor | None = None  # likewise
    heads: int = 0  # if any, the rows are cut into so many matrices
    transposed: bool = False  # each of those is transposed
    plus_one: bool = False
    negated_exponential: bool = False
    first_row: int | None = None  # if the file's tensor joins several of the model's: where this one lies there
    joined_rows: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether the values are the model's, in the same order and shape."""
        is_moved = self.rows is not None or self.columns is not None or self.heads
        return not (is_moved or self.plus_one or self.negated_exponential)

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        """Given the model's shape. The converter may drop dimensions of one."""
        rows, *rest = whole if self.rows is None else (len(self.rows), *whole[1:])
        if not self.heads:
            return rows, *rest
        matrix = rows // self.heads, *rest
        return self.heads, *(matrix[::-1] if self.transposed else matrix)

    def block_order(self, block: int) -> Tensor | None:
        """Where the file has each of the model's runs of `block` columns. None if it has taken a run apart."""
        assert self.columns is not None
        runs = self.columns.argsort().view(-1, block)
        order = runs[:, 0] // block
        return order if torch.equal(runs, order[:, None] * block + torch.arange(block, device="cpu")) else None

    def restore(self, values: Tensor, whole: Tensor) -> None:
        """Puts the file's values, which have `shape`, in their places in the model's tensor."""
        if self.negated_exponential:
            values = values.neg().log()
        if self.plus_one:
            values = values - 1
        if self.heads:
            values = (values.mT if self.transposed else values).flatten(0, 1)
        if self.columns is not None:
            values = values[:, self.columns.argsort()]
        whole[slice(None) if self.rows is None else self.rows] = values.to(whole.dtype)


def _swapped(count: int, outer: int, inner: int) -> Tensor:
    """The indices of `[.., outer, inner]` elements, in the order `[.., inner, outer]`."""
    return torch.arange(count, device="cpu").view(-1, outer, inner).mT.flatten()


def _split(count: int, heads: int, sizes: Sequence[int]) -> list[Tensor]:
    """The rows of each part, where every head has parts of these sizes."""
    return [part.flatten() for part in torch.arange(count, device="cpu").view(heads, -1).split(list(sizes), 1)]


def _tile_value_heads(piece: Piece, kind: str, config: Any, shape: Sequence[int]) -> Piece:
    """Qwen3.5 keeps the value heads of a key head together. llama.cpp takes one from each key head in turn."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    width = 1 if kind in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt") else config.linear_value_head_dim
    heads = _swapped(values, keys, values // keys)
    order = torch.arange(values * width, device="cpu").view(values, width)[heads].flatten()
    if kind == "ssm_out":
        return replace(piece, columns=order)
    before = shape[0] - len(order)  # the queries and the keys
    return replace(piece, rows=torch.cat([torch.arange(before, device="cpu"), before + order]))


def _qkv_rows(architecture: str, config: Any, layer: int) -> dict[str, int]:
    if architecture == "kimi-linear":
        return dict.fromkeys(("attn_q", "attn_k", "attn_v"), config.linear_num_heads * config.linear_head_dim)
    own = config.per_layer_config[layer] if architecture == "gemma4" else config
    head_dim = getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads
    # Qwen's hybrids have a gate with each query.
    queries, keys = (1 + (architecture in _QWEN_HYBRIDS)) * own.num_attention_heads, own.num_key_value_heads
    return {"attn_q": queries * head_dim, "attn_k": keys * head_dim, "attn_v": keys * head_dim}


def _qwen4_joins(config: Any) -> dict[str, dict[str, int]]:
    """Qwen4's converter joins the layers that have the same input. Each joined tensor, with the rows of its parts."""
    heads = config.linear_num_value_heads
    keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    return {
        "attn_qkv_gate": {"attn_qkv": 2 * keys + values, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        "hc_attn_down_inject": {"hc_attn_down": config.hc_lowrank, "hc_attn_inject": config.hc_count},
        "hc_ffn_down_inject": {"hc_ffn_down": config.hc_lowrank, "hc_ffn_inject": config.hc_count},
    }


def _joined(piece: Piece, kind: str, whole: str, rows: dict[str, int]) -> Piece:
    first = sum([*rows.values()][: [*rows].index(kind)])
    return replace(piece, name=piece.name.replace(kind, whole), first_row=first, joined_rows=sum(rows.values()))


def pieces_of(config: Any, name: str, shape: Sequence[int], present: Container[str] = ()) -> list[Piece]:
    """Where the model's tensor `name` goes, unless it is a routed expert's. Empty if llama.cpp has no place for it.

    Converters have stored some tensors in several ways. The names that are `present` in a file choose among those; by
    default, it is the usual way of today's.
    """
    architecture, config = architecture_of(config), config.get_text_config(decoder=True)
    if (own := usual_name(config, name)) is None:
        return []
    layer = layer_of(own)
    kind = own.removeprefix(f"blk.{layer}.").removesuffix(".weight").removesuffix(".bias")
    piece = Piece(own, negated_exponential=kind == "ssm_a")

    def named(other: str, rows: Tensor, **steps: Any) -> Piece:
        return Piece(own.replace(kind, other), rows, **steps)

    if kind == "attn_kv_b" and own not in present:
        heads = config.num_attention_heads
        keys, values = _split(shape[0], heads, (config.qk_nope_head_dim, config.v_head_dim))
        return [named("attn_k_b", keys, heads=heads, transposed=True), named("attn_v_b", values, heads=heads)]
    if kind == "ssm_in" and architecture == "qwen3next" and own not in present:
        heads, key = config.linear_num_key_heads, config.linear_key_head_dim
        value = config.linear_num_value_heads // heads * config.linear_value_head_dim
        *qkv, gate = _split(shape[0], heads, (key, key, value, value))
        return [named("attn_qkv", torch.cat(qkv)), named("attn_gate", gate)]
    if kind == "ffn_gate_up_shexp":
        gate, up = _split(shape[0], 1, 2 * [shape[0] // 2])
        return [named("ffn_gate_shexp", gate), named("ffn_up_shexp", up)]
    if kind == "indexer.qk_proj":
        queries, keys = _split(shape[0], 1, (shape[0] - config.indexer_head_dim, config.indexer_head_dim))
        return [named("indexer.q_proj", queries), named("indexer.k_proj", keys)]
    if kind == "ssm_norm":
        return [replace(piece, heads=config.n_groups) if architecture == "nemotron_h_moe" else piece]
    if "norm" in kind:
        return [replace(piece, plus_one=architecture in _QWEN_HYBRIDS)]
    if architecture in _TILES_VALUE_HEADS and ".linear_attn." in name:
        piece = _tile_value_heads(piece, kind, config, shape)
    if kind in ("attn_q", "attn_k") and architecture in _INTERLEAVES_ROTARY_HALVES:
        heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
        piece = replace(piece, rows=_swapped(shape[0], 2, shape[0] // heads // 2))
    if own in present or layer is None:
        return [piece]
    if kind in ("attn_q", "attn_k", "attn_v") and own.replace(kind, "attn_qkv") in present:
        return [_joined(piece, kind, "attn_qkv", _qkv_rows(architecture, config, layer))]
    joins = _qwen4_joins(config) if architecture == "qwen4exp" else {}
    return [_joined(piece, kind, whole, rows) for whole, rows in joins.items() if kind in rows] or [piece]
