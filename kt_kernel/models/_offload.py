"""Swaps a model's experts modules for ours."""

import warnings
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from kt_kernel import _core
from kt_kernel.models import dense
from kt_kernel.models._experts import PackedLinearExperts
from kt_kernel.models._keeping import keep_through_checkpoints
from kt_kernel.models._llama4 import name_backbone, sparse_forward
from kt_kernel.models._options import Options
from kt_kernel.models._origins import origin_of_module
from kt_kernel.models._packing import keep_examples_apart
from kt_kernel.models._padding import skip_padding
from kt_kernel.models._recognition import offloadable
from kt_kernel.models._residents import plan_automatically
from kt_kernel.models._saving import save_experts_too
from kt_kernel.models.dense._quantising import quantise
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._memory import keep_freed_memory, require_memory
from kt_kernel.ops.dense._threads import Threads

Model = TypeVar("Model", bound=nn.Module)


def install(model: nn.Module, name: str, experts: PackedLinearExperts) -> None:
    path = name.split(".")
    block = model.get_submodule(".".join(path[:-1]))
    setattr(block, path[-1], experts)
    if experts.layout.scales_input:
        block.forward = partial(sparse_forward, block)
    if experts.options.keep_experts:
        keep_through_checkpoints(model, name)
    for depth in range(len(path)):
        save_experts_too(model.get_submodule(".".join(path[:depth])))


def prepare_dense_layers(model: nn.Module, options: Options) -> None:
    """All that is done to the rest of a model, once its experts are in place."""
    if options.gpu_experts == "auto":
        plan_automatically(model)
    name_backbone(model)
    keep_examples_apart(model)
    products = "int8" if _core.products() == "int8" else options.products
    threads = Threads(options.threads or 0, options.pools or 0, products)
    parts = dense.use_kernels(model, threads) if options.dense_kernels else {}
    if options.dense_kernels:
        skip_padding(model, threads)
    if options.dense_weights != "auto":
        quantise(model, parts, options.dense_weights, threads)
    if parts:
        keep_freed_memory()
    if any(isinstance(m, nn.Linear) and m.weight.is_cpu and m.weight.dtype == torch.float16 for m in model.modules()):
        warnings.warn("in float16 the dense layers are very slow on most CPUs: use dtype=torch.bfloat16", stacklevel=5)


def _offload(model: Any, name: str, tied_to: str | None, layout: Layout, options: Options) -> None:
    stock = model.get_submodule(name)
    experts = PackedLinearExperts(stock, layout, options)
    if tied_to is None:
        require_memory(options.packed_bytes(layout), f"packing {name}")
        try:
            experts.pack(stock)
        except ValueError as error:
            raise ValueError(f"cannot offload {name}: {error}") from None
    else:
        experts.tie_to(model.get_submodule(tied_to))
    install(model, name, experts)


def offload(model: Model, options: Options) -> Model:
    layers = offloadable(model)
    for finding, _ in layers:
        if not finding.name:
            raise ValueError("offload_experts takes the model or block that holds the experts, not the experts module")
        if model.get_parameter(f"{finding.name}.down_proj").is_meta:
            raise ValueError(f"the weights of {finding.name} are not in memory; use kt_kernel.from_pretrained")
    owners = [(finding.name, layout) for finding, layout in layers if finding.tied_to is None]
    options.reserve_cache((origin_of_module(model.get_submodule(name), layout), layout) for name, layout in owners)
    for finding, layout in layers:
        _offload(model, finding.name, finding.tied_to, layout, options)
    prepare_dense_layers(model, options)
    dense.interleave_weights(model)
    return model
