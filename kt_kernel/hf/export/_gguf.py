"""A GGUF adapter: for each tensor of llama.cpp's model, a `.lora_a` and a `.lora_b` in that tensor's own order."""

import os
import re
import warnings
from collections.abc import Container, Iterator
from typing import Any

import gguf
import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_kernel.base._files import staged_file
from kt_kernel.formats.gguf._file import GgufFile, is_gguf
from kt_kernel.formats.gguf._names import architecture_of, experts_name, pieces_of
from kt_kernel.hf._experts import offloaded_modules
from kt_kernel.hf.export._update import Update, cannot_hold
from kt_kernel.ops._adapters import Lora, summed

_TARGET = "llama.cpp"
# It loads adapters for these modules, and then multiplies by the bare weights.
_IGNORED = {"deepseek2": r"(.*\.)?(q_proj|q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|lm_head)"}
# Build 9222 aborts on an adapter for these. Later source does not.
_FRAGILE = {"glm4moe": r".*\.(o_proj|mlp\.down_proj|shared_experts\.down_proj)"}


def unserved_modules(config: Any) -> str | None:
    """A pattern for the modules of this model whose adapters llama.cpp cannot be trusted with."""
    return (_IGNORED | _FRAGILE).get(architecture_of(config))


def _dense(update: Update, present: Container[str]) -> Iterator[tuple[str, Lora]]:
    model, architecture = update.model, architecture_of(update.model.config)
    if fragile := [module for module in update.dense if re.fullmatch(_FRAGILE.get(architecture, ""), module)]:
        cause = f"llama.cpp build 9222 aborts on an adapter for {fragile[0]} in {architecture} models"
        warnings.warn(f"{cause}: use a later build, or `kt-moe merge`", stacklevel=4)
    for module, lora in update.dense.items():
        is_embedding = update.is_embedding(module)
        if (is_embedding or module == "lm_head") and model.config.get_text_config(decoder=True).tie_word_embeddings:
            raise cannot_hold(_TARGET, f"an adapter to {module} alone, as the head shares the embedding", module)
        pieces = pieces_of(model.config, f"{module}.weight", (len(lora.b), lora.a.shape[1]), present)
        if not pieces or re.fullmatch(_IGNORED.get(architecture, ""), module) or re.search("vis(ual|ion)", module):
            raise cannot_hold(_TARGET, f"an adapter to {module}", module)
        for piece in pieces:
            a = lora.a if piece.columns is None else lora.a[:, piece.columns]
            part = Lora(a, lora.b if piece.rows is None else lora.b[piece.rows], lora.scale)
            if piece.first_row is not None:
                part = Lora(
                    a,
                    pad(part.b, (0, 0, piece.first_row, piece.joined_rows - piece.first_row - len(part.b))),
                    lora.scale,
                )
            yield piece.name, part


def _experts(update: Update, present: Container[str]) -> Iterator[tuple[str, Lora]]:
    for module, experts in offloaded_modules(update.model).items():
        layer, size = int(re.findall(r"layers\.(\d+)", module)[0]), experts.layout.intermediate_size
        joined = f"{experts_name(layer, 'gate_up')}.weight"
        parts = dict(update.projections(module)) if module in update.experts else {}
        if joined in present and (halves := [parts.pop(half, None) for half in ("gate", "up")]) != [None, None]:
            some = next(filter(None, halves))
            b = torch.cat([torch.zeros(len(some.b), size, some.b.shape[2]) if h is None else h.b for h in halves], 1)
            yield joined, Lora(some.a, b, some.scale)
        for projection, lora in parts.items():
            yield f"{experts_name(layer, projection)}.weight", lora


def _half(name: str, tensor: Tensor) -> Any:
    if not (tensor := tensor.half().contiguous()).isfinite().all():
        raise cannot_hold(_TARGET, f"{name}, whose values are too large for FP16")
    return tensor.numpy()


def write_gguf(update: Update, path: str | os.PathLike[str]) -> int:
    """Converters may join some tensors. If the base is a GGUF file, the adapter follows that one."""
    base = update.model.config.name_or_path
    present = GgufFile(base).tensors if is_gguf(base) else {}
    architecture = architecture_of(update.model.config)
    update.require_only_factors(_TARGET)
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder, and a GGUF adapter is one file")
    if os.path.exists(path) and os.path.getsize(path) and not _is_adapter(path):
        raise FileExistsError(f"{path} exists and is not a GGUF adapter, so it is not replaced")
    loras: dict[str, list[Lora]] = {}
    for name, lora in (*_dense(update, present), *_experts(update, present)):
        if present and name not in present:
            raise ValueError(f"the base's GGUF file has no {name}, which {update.origin} adapts")
        loras.setdefault(name, []).append(lora)
    with staged_file(path) as draft:
        writer = gguf.GGUFWriter(draft, architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # which means a scale of one, at any rank
        for name, lora in ((name, summed(parts)) for name, parts in loras.items()):
            writer.add_tensor(f"{name}.lora_a", _half(name, lora.a.T if name == "token_embd.weight" else lora.a))
            writer.add_tensor(f"{name}.lora_b", _half(name, lora.b * lora.scale))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    return update.rank


def _is_adapter(path: str | os.PathLike[str]) -> bool:
    """A slip of `--output` must not cost a model. An adapter's few keys come first in its file."""
    with open(path, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"GGUF") and gguf.Keys.Adapter.TYPE.encode() in start
