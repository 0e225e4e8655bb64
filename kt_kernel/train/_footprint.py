"""What a run's weights take in memory and on disk, from the model's config and headers."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME

from kt_kernel.adapters._targets import Targets
from kt_kernel.base._ranks import count_ranks
from kt_kernel.checkpoint._checkpoint import Checkpoint
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.checkpoint._shards import tensors_of
from kt_kernel.export._base import Base
from kt_kernel.models._configs import experts_per_token, unquantised
from kt_kernel.models._dense_weights import CachedBytes, DenseWeights, cacheable, dense_bytes
from kt_kernel.models._names import ModelNames
from kt_kernel.models._options import Options
from kt_kernel.models._recognition import meta_model, offloadable
from kt_kernel.ops._adamw import MOMENT_BYTES
from kt_kernel.ops._formats import FORMATS, LayerFormat
from kt_kernel.ops._layout import Layout
from kt_kernel.train._lora import choose_targets, count_values
from kt_kernel.train._settings import Settings

_BF16, _FP32 = 2, 4
_NO_DOWNLOADS = {"local_files_only": True}
# These are looked for in a `quantization_config`.
_FOUR_BITS = re.compile(r"bits': [2-4]\b|fp4", re.IGNORECASE)
_QUANTISES_DENSE = re.compile(r"quant_method': '(fp8|gptq|awq)")


@dataclass(frozen=True)
class Footprint:
    """Of one process. `trained` counts parameters, `flops` the operations for each token, and the others bytes."""

    frozen: list[int]  # for each layer, the experts' weights that can be read again from the disk
    fixed: float  # the other weights, the adapters and the optimizer's state
    gradients: float
    saving: float  # what loading, saving and resuming need for a moment, while there are no gradients
    trained: int
    flops: float  # of a forward pass
    trained_share: float  # of the weights, which need a third product for their own gradient
    saved_model: float  # on disk: the result of the run
    checkpoint: float
    linear: CachedBytes = field(default_factory=CachedBytes)  # the dense weights that can be read again too
    experts_share: float = 0  # of `flops`


def _count_saved(adapter: Path) -> int:
    """The values of an adapter. A pickled one has no header, and takes at least two bytes for each."""
    if (file := adapter / SAFETENSORS_WEIGHTS_NAME).is_file():
        return sum(math.prod(tensor.shape) for tensor in tensors_of(file).values())
    return sum(file.stat().st_size for file in adapter.glob(WEIGHTS_NAME)) // _BF16


class Sizes:
    """Of a model, and of the `adapter` that a run starts from. No weight is read."""

    layouts: dict[str, Layout]  # of the modules that own their experts
    file: Path | None  # one of those with the weights, once they are on this machine
    is_header_only = False  # whether that file has a hole in place of the weights

    def __init__(self, name: str, revision: str | None = None, adapter: Path | None = None) -> None:
        self.base, self._adapter = Base(name, revision), adapter
        self.experts_per_token = experts_per_token(self.base.model.config) or 1
        config, self.quantisation = unquantised(self.base.config)
        self._skeleton = meta_model(config, trust_remote_code=False)
        layers = offloadable(self._skeleton)
        self._owners = {finding.name: finding.tied_to or finding.name for finding, _ in layers}
        self._every_layout = {finding.name: layout for finding, layout in layers}
        self.parameters = self._skeleton.num_parameters()
        self._targets: dict[object, Targets] = {}
        self.read_headers()

    @property
    def _local(self) -> Checkpoint:
        checkpoint = self.base.checkpoint
        return checkpoint if checkpoint.gguf else open_checkpoint(checkpoint.name, checkpoint.hub | _NO_DOWNLOADS)

    def read_headers(self, downloads: bool = False) -> None:
        """Without `downloads`, a model that is not on this machine is sized by its config, which is less exact."""
        self._dense: dict[object, dict[str, int]] = {}
        checkpoint, names = self.base.checkpoint if downloads else self._local, ModelNames(self._skeleton)
        layouts = {name: self._every_layout[name] for name in self._owners.values()}
        formats: dict[str, LayerFormat]
        try:
            stored = checkpoint.stored(names, self._every_layout, self.quantisation)
        except OSError:
            if downloads:
                raise
            self.file, formats = None, dict.fromkeys(layouts, FORMATS[self._likely_format])
        else:
            self.file, formats = next(iter(stored.tensors.values())).file, dict.fromkeys(layouts, FORMATS["bf16"])
            if self.quantisation or checkpoint.gguf:
                layers, _ = stored.experts(names, self._every_layout, self._owners)
                formats = {name: layers[name].weight_format(must_agree=False) for name in layouts}
        self.layouts = {name: replace(layout, stored_format=formats[name]) for name, layout in layouts.items()}

    @property
    def _likely_format(self) -> str:
        return "int4" if _FOUR_BITS.search(str(self.quantisation)) else "fp8" if self.quantisation else "bf16"

    @property
    def dense_parameters(self) -> int:
        return self.parameters - sum(layout.num_weights for layout in self.layouts.values())

    def dense_bytes(self, settings: Settings, dtype: torch.dtype) -> int:
        if settings.method == "full":
            return self.dense_parameters * dtype.itemsize
        return sum(self._dense_sizes(settings, dtype).values())

    def _dense_sizes(self, settings: Settings, dtype: torch.dtype) -> dict[str, int]:
        if (key := (settings.dense_weights, settings.dense_kernels, dtype)) not in self._dense:
            if self.file:
                sizes = dense_bytes(self._local, self._skeleton, settings, dtype)
            else:
                if settings.dense_weights == "auto" and _QUANTISES_DENSE.search(str(self.quantisation)):
                    settings = replace(settings, dense_weights=self._likely_format, dense_kernels=True)
                sizes = DenseWeights({}, self._skeleton, ModelNames(self._skeleton), settings, dtype).sizes(
                    self._owners
                )
            self._dense[key] = sizes
        return self._dense[key]

    def targets(self, settings: Settings) -> Targets:
        """Finding them takes a look at every expert, so it is done once for each kind of adapter."""
        if (key := (settings.trains_weights, settings.rank, settings.expert_rank)) not in self._targets:
            self._targets[key] = choose_targets(self.base.model, settings)
        return self._targets[key]

    def adapter_values(self, settings: Settings) -> tuple[int, int]:
        """All of them, and those that learn."""
        if not settings.has_adapters:
            return 0, 0
        if self._adapter:
            return (values := _count_saved(self._adapter)), values
        values = count_values(self.base.model, targets := self.targets(settings))
        return values, count_values(self.base.model, replace(targets, parameters={})) if settings.skip_lora else values

    def _forward_flops(self) -> float:
        model: Any = self._skeleton
        head = getattr(model.get_output_embeddings(), "weight", None)
        tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        looked_up = sum(table.numel() for table in tables if table is not head)
        return 2 * (self.dense_parameters - looked_up) + self._experts_flops()

    def _experts_flops(self) -> float:
        return (
            2 * self.experts_per_token * sum(one.num_weights / one.num_experts for one in self._every_layout.values())
        )

    def footprint(self, settings: Settings, dtype: torch.dtype, chosen: Mapping[str, int]) -> Footprint:
        """`chosen` has the number of trained experts in each layer that has any."""
        options = Options(settings.weights, expert_parallel=settings.expert_parallel)
        layouts, dense = self.layouts, self.dense_bytes(settings, dtype)
        frozen = [options.packed_bytes(one) for name, one in layouts.items() if chosen.get(name, 0) < one.num_experts]
        linear = CachedBytes()
        if frozen and settings.method != "full" and settings.device == "cpu":
            sizes = self._dense_sizes(settings, dtype)
            linear = CachedBytes.of({name: sizes[name] for name in cacheable(self._skeleton, settings, dtype)})
        adapters, learning = self.adapter_values(settings)
        experts = sum(count * layouts[name].num_weights // layouts[name].num_experts for name, count in chosen.items())
        own_experts = experts / (count_ranks() if settings.expert_parallel else 1)
        trained_dense = self.dense_parameters if settings.method == "full" else 0
        trained = learning + experts + trained_dense

        replicated = _FP32 * learning + dtype.itemsize * trained_dense
        gradients = 0 if settings.update_in_backward else replicated + _BF16 * own_experts
        if settings.trains_weights:
            moments = MOMENT_BYTES * (learning + own_experts + trained_dense)
            saved_model = self.parameters * dtype.itemsize
            checkpoint = saved_model + MOMENT_BYTES * trained
            # A layer's experts are saved in a copy, and the dense layers are resumed from one.
            layer = dtype.itemsize * max(layout.num_weights for layout in layouts.values())
            saving = max(2 * layer, self.dense_parameters * dtype.itemsize)
        else:
            moments, saved_model = 2 * _FP32 * learning, _FP32 * adapters
            checkpoint, saving = saved_model + moments, saved_model
        reference = _FP32 * learning if settings.dpo and settings.adapter else 0
        kept = _FP32 * adapters + reference + _BF16 * own_experts + moments
        return Footprint(
            frozen=frozen,
            fixed=(dense - linear.total if settings.device == "cpu" else 0) + kept,
            gradients=gradients + (replicated if count_ranks() > 1 else 0),  # DDP has buckets for them.
            saving=saving,
            trained=trained,
            flops=self._forward_flops(),
            experts_share=self._experts_flops() / self._forward_flops(),
            trained_share=(experts + trained_dense) / self.parameters,
            saved_model=saved_model,
            checkpoint=checkpoint,
            linear=linear,
        )
