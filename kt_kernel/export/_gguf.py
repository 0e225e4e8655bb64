"""A GGUF adapter: for each tensor of llama.cpp's model, a `.lora_a` and a `.lora_b` in that tensor's own order."""

import os
import re
import struct
import warnings
from collections.abc import Container, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from kt_kernel.base._files import staged_file
from kt_kernel.checkpoint._checkpoint import Checkpoint
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.checkpoint.gguf._names import architecture_of, experts_name
from kt_kernel.checkpoint.gguf._pieces import pieces_of
from kt_kernel.export._servers import SERVERS, Published, aborts_llama_cpp, require_served
from kt_kernel.export._update import Update, cannot_hold
from kt_kernel.models._names import ModelNames
from kt_kernel.ops._adapters import Lora, summed


def _dense(update: Update, present: Container[str]) -> Iterator[tuple[str, Lora]]:
    config = update.model.config
    if fragile := [module for module in update.dense if aborts_llama_cpp(config, module)]:
        cause = f"llama.cpp build 9222 aborts on an adapter for {fragile[0]} in {architecture_of(config)} models"
        warnings.warn(f"{cause}: use a later build, or `kt-moe merge`", stacklevel=4)
    for module, lora in update.dense.items():
        for piece in pieces_of(config, f"{module}.weight", (len(lora.b), lora.a.shape[1]), present):
            a = lora.a if piece.columns is None else lora.a[:, piece.columns]
            part = Lora(a, lora.b if piece.rows is None else lora.b[piece.rows], lora.scale)
            if piece.first_row is not None:
                rows_after = piece.joined_rows - piece.first_row - len(part.b)
                part = Lora(a, pad(part.b, (0, 0, piece.first_row, rows_after)), lora.scale)
            yield piece.name, part


def _expert_scales(update: Update, base: Checkpoint) -> dict[str, Tensor]:
    """Gemma 4 scales each expert's output, and llama.cpp scales only the base's share of it.

    So the adapter must take in these scales. They are keyed by the experts modules whose down projection is adapted.
    """
    if architecture_of(update.model.config) != "gemma4":
        return {}
    adapted = [module for module in update.layouts if "down" in dict(update.projections(module))]
    names = {module: module.removesuffix("experts") + "router.per_expert_scale" for module in adapted}
    scales: dict[str, Tensor] = {module: update.model.get_parameter(name).detach() for module, name in names.items()}
    if any(scale.is_meta for scale in scales.values()):
        homes = ModelNames(update.model)
        tensors = base.stored(homes, update.layouts).tensors
        stored = {home: tensor for name, tensor in tensors.items() if "per_expert" in name for home in homes(name)}
        for name in sorted({*names.values()} - stored.keys()):
            raise ValueError(f"{base.name} lacks {name}")
        scales = {module: stored[name].read() for module, name in names.items()}
    if (most := max((float((scale.float() - 1).abs().max()) for scale in scales.values()), default=0)) > 0:
        cause = "llama.cpp build 9222 applies Gemma 4's per_expert_scale to this adapter a second time"
        effect = f"which changes an expert's update by up to {most:.1%}"
        warnings.warn(f"{cause}, {effect}: use a later build, or `kt-moe merge`", stacklevel=4)
    return {module: scale.float().cpu() for module, scale in scales.items()}


def _experts(update: Update, present: Container[str], scales: dict[str, Tensor]) -> Iterator[tuple[str, Lora]]:
    for module, layout in update.layouts.items():
        layer, size = int(re.findall(r"layers\.(\d+)", module)[0]), layout.intermediate_size
        joined = f"{experts_name(layer, 'gate_up')}.weight"
        parts = dict(update.projections(module))
        if module in scales:
            parts["down"] = Lora((down := parts["down"]).a, down.b * scales[module][:, None, None], down.scale)
        # Gemma 4's converter always joins gate and up.
        is_joined = joined in present if present else architecture_of(update.model.config) == "gemma4"
        if is_joined and (halves := [parts.pop(half, None) for half in ("gate", "up")]) != [None, None]:
            some = next(filter(None, halves))
            b = torch.cat([torch.zeros(len(some.b), size, some.b.shape[2]) if h is None else h.b for h in halves], 1)
            yield joined, Lora(some.a, b, some.scale)
        for projection, lora in parts.items():
            yield f"{experts_name(layer, projection)}.weight", lora


def _half(name: str, tensor: Tensor) -> numpy.ndarray:
    if not (tensor := tensor.half().contiguous()).isfinite().all():
        raise cannot_hold(SERVERS["gguf"], f"{name}, whose values are too large for FP16")
    return tensor.numpy()


def _write(writer: gguf.GGUFWriter, file: Path, tensors: dict[str, Any]) -> None:
    """The package writes the header alone. It would give the values to NumPy's `tofile`, which hides a full disk."""
    for name, values in tensors.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with file.open("ab") as stream:
        for data in (b"", *(values.data for values in tensors.values())):
            stream.write(data)
            stream.write(bytes(-stream.tell() % writer.data_alignment))


def _is_gguf_export(file: Path) -> bool:
    """Ours have four keys, of which the last is an alpha of 0. llama.cpp's converter writes more, and a true alpha."""
    with file.open("rb") as stream:
        start = stream.read(512)
    alpha = gguf.Keys.Adapter.LORA_ALPHA.encode() + struct.pack("<If", gguf.GGUFValueType.FLOAT32, 0.0)
    return start.startswith(b"GGUF") and start[16:24] == struct.pack("<Q", 4) and alpha in start


def require_replaceable_file(file: str | os.PathLike[str]) -> None:
    """A slip of `--output` must not cost a model or an adapter, so only an earlier export is replaced."""
    if (file := Path(file)).is_dir():
        raise IsADirectoryError(f"{file} is a folder, and a GGUF adapter is one file")
    if file.exists() and not (file.is_file() and (not file.stat().st_size or _is_gguf_export(file))):
        raise FileExistsError(f"{file} exists and is not a GGUF adapter that kt-moe exported, so it is not replaced")


def write_gguf(update: Update, path: str | os.PathLike[str], base: Checkpoint | None = None) -> int:
    """Converters may join some tensors. If the base is a GGUF file, the adapter follows that one."""
    base = base or open_checkpoint(update.model.config.name_or_path or "")
    present = base.gguf.tensors if base.gguf else {}
    architecture = architecture_of(update.model.config)
    require_served("gguf", update, Published(update.model))
    require_replaceable_file(path)
    loras: dict[str, list[Lora]] = {}
    for name, lora in (*_dense(update, present), *_experts(update, present, _expert_scales(update, base))):
        if present and name not in present:
            raise ValueError(f"the base's GGUF file has no {name}, which {update.origin} adapts")
        loras.setdefault(name, []).append(lora)
    with staged_file(path) as draft:
        writer = gguf.GGUFWriter(draft, architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # which means a scale of one, at any rank
        tensors = {}
        for name, lora in ((name, summed(parts)) for name, parts in loras.items()):
            tensors[f"{name}.lora_a"] = _half(name, lora.a.T if name == "token_embd.weight" else lora.a)
            tensors[f"{name}.lora_b"] = _half(name, lora.b * lora.scale)
        _write(writer, draft, tensors)
    return update.rank
