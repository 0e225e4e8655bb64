"""Runs the layers around the experts on our kernels, where they sit on the CPU. Names and parameters stay stock."""

import torch
from torch import nn
from transformers import PreTrainedModel

from kt_kernel.models.dense._attention import Attention
from kt_kernel.models.dense._compressor import Compressor
from kt_kernel.models.dense._delta_rule import DeltaRule, KimiDelta
from kt_kernel.models.dense._embedding import Embedding
from kt_kernel.models.dense._grouped_linear import GroupedLinear
from kt_kernel.models.dense._head import fuse_head_and_loss
from kt_kernel.models.dense._indexer import Indexer
from kt_kernel.models.dense._linear import Linear, LoraLinear
from kt_kernel.models.dense._mamba import Mamba2
from kt_kernel.models.dense._masks import defer_masks
from kt_kernel.models.dense._mlp import MLP
from kt_kernel.models.dense._modules import KernelModule, convert, is_on_host
from kt_kernel.models.dense._ngrams import NGrams
from kt_kernel.models.dense._norm import RMSNorm
from kt_kernel.models.dense._router import Router
from kt_kernel.models.dense._streams import GatedStreams, WeightedStreams
from kt_kernel.ops._memory import interleave
from kt_kernel.ops.dense._threads import Threads

MIXINS: tuple[type[KernelModule], ...] = (
    Linear,
    LoraLinear,
    Embedding,
    Router,
    Attention,
    DeltaRule,
    KimiDelta,
    Mamba2,
    RMSNorm,
)
MIXINS += (MLP, GroupedLinear, Indexer, Compressor, WeightedStreams, GatedStreams, NGrams)


def use_kernels(model: nn.Module, threads: Threads) -> dict[str, str]:
    """Returns the part that runs each module, by the module's name. The model may be on `meta`."""
    convert(model, MIXINS, threads)
    parts = {}
    for name, module in model.named_modules():
        if isinstance(module, KernelModule):
            parts[name] = module.part
        elif isinstance(module, PreTrainedModel) and "forward" not in vars(module) and is_on_host(module):
            if fuse_head_and_loss(module):
                parts[name] = "head and loss"
            elif any(isinstance(layer, Attention) for layer in module.modules()):
                defer_masks(module)
    return parts


def interleave_weights(model: nn.Module) -> None:
    """Spreads the linear layers' BF16 weights over the NUMA nodes, since the threads of all nodes read them."""
    for module in model.modules():
        if isinstance(module, Linear | GroupedLinear) and module.weight.dtype == torch.bfloat16:
            interleave(module.kernel_threads.runtime, module.weight)
