"""`merge_checkpoint`: the base's tensors pass from its files to new ones, and take in the adapter on the way."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import tqdm

from kt_kernel.base._files import require_empty, staged_empty_folder
from kt_kernel.base._machine import fit_torch_to_quota
from kt_kernel.base._private import set_checkpoint_conversions
from kt_kernel.checkpoint._experts import Source
from kt_kernel.checkpoint._shard_writer import Pending, copied, write_shards
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.export._base import Base
from kt_kernel.export._side_files import write_side_files
from kt_kernel.export._update import Update
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.models._names import ModelNames
from kt_kernel.models._unloaded import plain_tensors
from kt_kernel.ops._adapters import Lora

_NEW_ROWS = ".token_adapter.trainable_tokens_delta"


def _rounded(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.to(dtype)
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        raise ValueError(f"{name} is not finite in {dtype} once the adapter is merged")
    return values


def _expert_matrices(uses: list[tuple[Source, Lora | None]], dtype: torch.dtype) -> Iterator[Tensor]:
    """Of one stored tensor, an expert at a time. Each use is some rows of one expert's matrix."""
    by_index: dict[int | None, list[tuple[Source, Lora | None]]] = {}
    for use in uses:
        by_index.setdefault(use[0].index, []).append(use)
    for _, own in sorted(by_index.items(), key=lambda item: item[0] or 0):
        values = own[0][0].values(torch.float32)
        for source, lora in own:
            if lora is not None:
                values[source.rows].addmm_(lora.b[source.slot].float(), lora.a[source.slot].float(), alpha=lora.scale)
        yield _rounded(source.stored.name, values.T if source.transposed else values, dtype)


def tied_experts(model: Any) -> list[str]:
    """The experts modules that have another layer's weights. One tensor cannot take in both layers' adapters."""
    return [module for module in offloaded_modules(model) if f"{module}.down_proj" in model.all_tied_weights_keys]


class _Merge:
    def __init__(self, base: Base, update: Update) -> None:
        self.update, self.model, self.names = update, base.model, ModelNames(base.model)
        self.stored = base.checkpoint.stored(self.names, update.layouts)
        set_checkpoint_conversions(self.model, self.names.rules_for(self.stored.tensors))
        config = base.config
        dtype = config.dtype or config.get_text_config(decoder=True).dtype or torch.bfloat16
        self.dtype = cast(torch.dtype, dtype)  # of what is decoded
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        self.tied: dict[str, str] = dict(self.model.all_tied_weights_keys)
        self.whole: dict[str, Tensor] = {}
        self.new_rows: dict[str, tuple[list[int], Tensor]] = {}
        self.config_changes: dict[str, object] = {}
        for key, tensor in update.rest.items():
            if ".modules_to_save." not in key and ".original_module." not in key:  # PEFT's copies of a saved embedding
                self._sort(key, tensor)
        self.changed = {*self.whole, *self.new_rows, *(f"{module}.weight" for module in update.dense)}

    def _sort(self, key: str, tensor: Tensor) -> None:
        name = key.replace(_NEW_ROWS, ".weight").replace(".token_adapter", "").replace(".base_layer", "")
        vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        shape = self.shapes.get(name)
        if shape is not None and key.endswith(_NEW_ROWS):
            chosen = self.update.config.trainable_token_indices
            if isinstance(chosen, dict):
                chosen = next(rows for module, rows in chosen.items() if name.endswith(f"{module}.weight"))
            followers = [head for head, source in self.tied.items() if source == name]
            self.new_rows |= dict.fromkeys([name, *followers], (list(chosen or ()), tensor))
            return
        if shape is None or tensor.shape[1:] != shape[1:] or (tensor.shape != shape and shape[0] != vocabulary):
            raise ValueError(f"{key} in {self.update.origin} has no place in this model: is it for another one?")
        if tensor.shape != shape:
            self.config_changes["vocab_size"] = len(tensor)
        self.whole[name] = tensor

    def _experts(self) -> tuple[list[Pending], dict[str, StoredTensor]]:
        """Also the checkpoint's other tensors."""
        for module in tied_experts(self.model):
            raise ValueError(f"{module} shares its weights with another layer, so their adapters cannot be merged")
        layers, others = self.stored.experts(self.names, self.update.layouts)
        uses: dict[str, list[tuple[Source, Lora | None]]] = {}
        result = []
        for module, layer in layers.items():
            loras = dict(self.update.projections(module))
            for source in layer.matrices:
                name, parts = source.stored.name, source.stored.tensors
                if name not in uses:
                    dtype = self.dtype if source.quantised else parts[""].dtype
                    pieces = partial(_expert_matrices, uses.setdefault(name, []), dtype)
                    result.append(Pending(name, dtype, source.shape, pieces))
                    if self.update.layouts[module].has_bias:
                        result.append(copied(parts["_bias"], source.index is not None))
                uses[name].append((source, loras.get(source.projection)))
        return result, others

    def _as_stored(self, name: str, values: dict[str, Tensor]) -> Tensor:
        """The checkpoint's tensor `name`, from the model's. transformers' conversions only move values about."""
        stored = revert_weight_conversion(self.model, values)
        return next(iter(stored.values())) if len(stored) == 1 else stored[name]

    def _product(self, parameter: str) -> Tensor:
        module = parameter.removesuffix(".weight")
        if (lora := self.update.dense.get(module)) is None:
            return torch.zeros(self.shapes[parameter])
        product = (lora.b.float() * lora.scale) @ lora.a.float()
        return product.T if self.update.is_embedding(module) else product

    def _dense_values(self, name: str, tensor: StoredTensor, homes: list[str]) -> list[Tensor]:
        if any(home in self.whole for home in homes):
            if missing := [home for home in homes if home not in self.whole]:
                raise ValueError(f"{self.update.origin} holds only a part of {name} whole: it lacks {missing[0]}")
            values = self._as_stored(name, {home: self.whole[home] for home in homes}).to(torch.float32, copy=True)
        else:
            values = tensor.read().float()
        if homes[0] in self.new_rows:
            rows, new = self.new_rows[homes[0]]
            values[rows] = new.float()
        if any(home.removesuffix(".weight") in self.update.dense and home.endswith(".weight") for home in homes):
            values += self._as_stored(name, {home: self._product(home) for home in homes})
        return [_rounded(name, values, tensor.dtype)]

    def _dense(self, name: str, tensor: StoredTensor, homes: list[str]) -> Pending:
        if not self.changed.intersection(homes):
            return Pending(name, tensor.dtype, tensor.shape, copied(tensor).pieces)
        shape = tensor.shape
        if homes[0] in self.whole and self.whole[homes[0]].shape != self.shapes[homes[0]]:  # a resized vocabulary
            shape = (*self.whole[homes[0]].shape,)
        return Pending(name, tensor.dtype, shape, partial(self._dense_values, name, tensor, homes))

    def tensors(self) -> list[Pending]:
        result, others = self._experts()
        others = plain_tensors(others, self.names, self.stored.scheme, self.dtype)
        homes = {name: self.names(name) for name in others}
        holder = {home: name for name in others for home in homes[name]}
        if self.changed & {*self.tied, *self.tied.values()}:  # The adapter has made them differ, or may have.
            self.config_changes["tie_word_embeddings"] = False
            for head in self.tied.keys() - holder.keys():
                (name,) = revert_weight_conversion(self.model, {head: torch.empty(0)})
                others[name], homes[name], holder[head] = others[holder[self.tied[head]]], [head], name
        for parameter in sorted(self.changed - holder.keys()):
            raise ValueError(f"{self.stored.origin} lacks {parameter}, which {self.update.origin} changes")
        return [self._dense(name, tensor, homes[name]) for name, tensor in others.items()] + result


def merge_checkpoint(
    adapter: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
) -> None:
    """Writes a saved adapter's base, with the adapter added, as a checkpoint under the base's own tensor names.

    The base is the model that the adapter names, or `base` at `revision`. Only one of its matrices is in memory at a
    time. `folder` must be new or empty.
    """
    adapter, folder = os.fspath(adapter), Path(folder)
    require_empty(folder)
    fit_torch_to_quota()
    source = Base.of(adapter, base, revision)
    update = Update.of_folder(source.model, adapter)
    update.require_plain_lora()
    merge = _Merge(source, update)
    tensors = merge.tensors()
    needed = sum(tensor.nbytes for tensor in tensors)
    with staged_empty_folder(folder) as stage:  # which has by now freed the room that a killed merge took
        if needed > (free := shutil.disk_usage(stage).free):
            raise OSError(f"{folder} needs {needed / 1e9:.3g} GB, and its disk has {free / 1e9:.3g} GB free")
        write_side_files(stage, source, adapter, merge.config_changes)
        with tqdm(total=needed, desc="Merging", unit="B", unit_scale=True, disable=None) as progress:
            write_shards(stage, tensors, advance=progress.update)
