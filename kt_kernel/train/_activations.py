"""The memory that a batch's activations take, counted on the model's own code before any weight is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from kt_kernel.integrations._connecting import connect
from kt_kernel.models._configs import experts_per_token
from kt_kernel.models._experts import PackedLinearExperts, offloaded_modules
from kt_kernel.models._offload import prepare_dense_layers
from kt_kernel.models._options import Options
from kt_kernel.ops._kept import Result
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._memory import tensors_in
from kt_kernel.ops._moe import moe
from kt_kernel.ops._step import Call, empty_saved
from kt_kernel.train._footprint import Sizes
from kt_kernel.train._hollow import Hollow, Meter
from kt_kernel.train._lora import wrap_in_peft
from kt_kernel.train._settings import Settings

# For each token and each value of the hidden state: the final norm, the head's input, and their gradients.
_HEAD_BYTES = 12
_SLACK = 1.08  # The allocators round sizes up and leave gaps.
_PANEL = 64  # The kernels pad an expert's width to a multiple of this.
# With just enough padding for it to be skipped, a batch takes the most memory, as its other rows are then copied.
_WORST_PADDING = 0.07
_LOGITS_BLOCK = 160 << 20
_ROUTER_BYTES = 8  # For each token and expert, the balancing loss keeps a logit and a probability.


class Shape(NamedTuple):
    rows: int
    length: int
    may_be_padded: bool = False

    @property
    def tokens(self) -> int:
        return self.rows * self.length


@dataclass(frozen=True)
class Activations:
    """In bytes. Each layer holds `kept` for the backward pass, or `checkpointed` if it is computed again there."""

    kept: Sequence[float]
    checkpointed: Sequence[float]
    working: float  # what the layer that is running needs besides
    logits: float  # one block of them, however large the batch
    results: Sequence[float] = ()  # what a checkpointed layer holds in addition, if its experts are not computed again

    def split(self, level: int) -> tuple[int, int]:
        """The first so many layers are checkpointed, and the first so many of those compute their experts again.

        A byte of the experts' results saves about twice the work that other activations do. So as `level` rises, every
        layer is checkpointed before any gives those up.
        """
        count = len(self.kept)
        return (min(level, count), max(level - count, 0)) if self.results else (level, level)

    def total(self, level: int, batches: float = 1) -> float:
        """The layers that are not checkpointed have been freed by the time that the others are repeated."""
        checkpointed, repeated = self.split(level)
        kept = max([sum(self.kept[checkpointed:]), *self.kept[:checkpointed]])
        held = sum(self.checkpointed[:checkpointed]) + sum(self.results[repeated:checkpointed])
        return _SLACK * batches * (held + kept + self.working) + self.logits


def decoder_layers(model: nn.Module) -> nn.ModuleList:
    """The outermost list of modules that has routed experts."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return next(layers for layers in lists if offloaded_modules(layers))


def _run_no_experts(layout: Layout, _: object, call: Call, __: bool) -> Result:
    """A `Runner` that makes the tensors that the kernels would."""

    def backward(call: Call, *_: object) -> list[Tensor | None]:
        return [torch.empty_like(call.x), torch.empty_like(call.routing_weights), *[None] * len(call.adapters)]

    width = -(-layout.intermediate_size // _PANEL) * _PANEL * (2 if layout.activation.has_gate else 1)
    saved = empty_saved(call, width, lambda shape, dtype: call.x.new_empty(shape, dtype=dtype))
    return torch.empty_like(call.x), (call.x, call.expert_ids, call.routing_weights, *saved), backward


def _without_experts(layout: Any, *arguments: Any) -> Tensor:
    """Stands in for a `HybridLayer`."""
    return moe(layout, *arguments[:4], runner=partial(_run_no_experts, layout))


def _kinds(model: PreTrainedModel) -> list[int]:
    """For each layer, the first one that is built as it is."""
    types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    forms = [
        (types[number : number + 1], [(name, one.shape) for name, one in layer.named_parameters()])
        for number, layer in enumerate(decoder_layers(model))
    ]
    return [forms.index(form) for form in forms]


def _leave_meta(module: nn.Module, dtype: torch.dtype) -> None:
    """A stack of experts or a lookup table may be larger than the system will map, so one value stands for it."""
    for name, old in list(module.named_parameters(recurse=False)):
        shape = () if isinstance(module, PackedLinearExperts | nn.Embedding) else old.shape
        values = torch.empty(shape, dtype=dtype if old.is_floating_point() else old.dtype).expand(old.shape)
        delattr(module, name)
        module.register_parameter(name, nn.Parameter(values, requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        fill = torch.zeros if buffer.is_floating_point() else torch.ones  # Integers are indices, or divisors.
        setattr(module, name, fill(buffer.shape, dtype=buffer.dtype))


def _first_layers(sizes: Sizes, count: int, settings: Settings, dtype: torch.dtype) -> PreTrainedModel:
    """The model as the run will have it, but shorter. Its weights are never written, so they take no memory."""
    model = sizes.base.new_model()
    del decoder_layers(model)[count:]
    for module in model.modules():
        _leave_meta(module, dtype)
        if isinstance(module, PackedLinearExperts):
            stacks = SimpleNamespace(merged={}, trained=None)
            vars(module).update(layer=partial(_without_experts, module.layout), stacks=stacks)
    prepare_dense_layers(model, Options(threads=settings.threads, dense_kernels=settings.dense_kernels))
    model.requires_grad_(settings.method == "full")
    if settings.has_adapters:
        targets, modules = replace(sizes.targets(settings)), dict(model.named_modules())
        targets.modules = {name: size for name, size in targets.modules.items() if name in modules}
        targets.parameters = {k: size for k, size in targets.parameters.items() if k.rpartition(".")[0] in modules}
        if targets.modules or targets.parameters:
            wrap_in_peft(connect(model), settings, targets)
    return model.train()


class _Watch:
    """Notes what each layer leaves behind in the forward pass, and how far above that either pass goes."""

    def __init__(self, meter: Meter, layers: nn.ModuleList) -> None:
        self._meter = meter
        self.levels: list[int] = []  # before each layer, and after the last
        self.inputs: list[int] = []
        self.working = 0
        for layer in layers:
            layer.register_forward_pre_hook(self._begin_layer, with_kwargs=True)
        layers[-1].register_forward_hook(self._end_layer)

    def _end_layer(self, *_: object) -> None:
        self.levels.append(self._meter.live)
        self.working = max(self.working, self._meter.take_peak() - self._meter.live)

    def _begin_layer(self, _: nn.Module, args: object, kwargs: object) -> None:
        self._end_layer()
        self.inputs.append((hidden := next(tensors_in((args, kwargs)))).nbytes)
        hidden.register_hook(partial(self._end_backward, len(self.levels)))

    def _end_backward(self, level: int, _: Tensor) -> None:
        self.working = max(self.working, self._meter.take_peak() - self.levels[level])


def _probe(model: Any, shape: Shape, dtype: torch.dtype) -> _Watch:
    """A forward and a backward pass on hollow hidden states."""
    watch = _Watch(meter := Meter(), decoder_layers(model))
    model.get_input_embeddings().register_forward_hook(lambda _, __, out: Hollow(out, meter).requires_grad_())
    for parameter in model.parameters():
        if parameter.requires_grad:  # The gradients are counted with the weights.
            parameter.register_post_accumulate_grad_hook(lambda one: setattr(one, "grad", None))
    ids = torch.zeros(shape.rows, shape.length, dtype=torch.int64)
    mask = torch.ones_like(ids)
    if shape.may_be_padded and shape.rows > 1:
        mask.view(-1)[-min(math.ceil(_WORST_PADDING * shape.tokens), shape.length - 1) :] = 0
    weights = {one.untyped_storage() for one in (*model.parameters(), *model.buffers())}

    def count_saved(tensor: Tensor) -> Tensor:
        """Masks and positions do not come from the hidden states, so they are real."""
        if type(tensor) is Tensor and tensor.untyped_storage() not in weights:
            meter.count(tensor.untyped_storage())
        return tensor.detach()

    with torch.autocast("cpu", enabled=dtype == torch.bfloat16), saved_tensors_hooks(count_saved, lambda one: one):
        hidden = model.base_model(input_ids=ids, attention_mask=mask, use_cache=False)[0]
    hidden.backward(torch.empty_like(hidden))
    return watch


def _expert_results(model: PreTrainedModel, layer: nn.Module, dtype: torch.dtype) -> int:
    """The bytes for each token that `keep_experts` holds."""
    layouts, rows = [one.layout for one in offloaded_modules(layer).values()], experts_per_token(model.config) or 1
    return sum(4 * rows * one.intermediate_size + dtype.itemsize * one.hidden_size for one in layouts)


def count_activations(sizes: Sizes, settings: Settings, shape: Shape, dtype: torch.dtype) -> Activations:
    """Of one batch. Only the layers up to the last new kind of layer are run."""
    model, kinds = sizes.base.model, _kinds(sizes.base.model)
    with torch.random.fork_rng([]):
        watch = _probe(_first_layers(sizes, max(kinds) + 1, settings, dtype), shape, dtype)
    kept, checkpointed, results = [], [], []
    for layer, kind in zip(decoder_layers(model), kinds, strict=True):
        router = shape.tokens * _ROUTER_BYTES * sum(one.num_experts for one in offloaded_modules(layer).values())
        results.append(shape.tokens * _expert_results(model, layer, dtype))
        kept.append(watch.levels[kind + 1] - watch.levels[kind] + router)
        checkpointed.append(watch.inputs[kind] + router)
    vocabulary, hidden = model.get_input_embeddings().get_parameter("weight").shape
    logits = min(shape.tokens * vocabulary * dtype.itemsize, _LOGITS_BLOCK)
    return Activations(kept, checkpointed, watch.working + shape.tokens * hidden * _HEAD_BYTES, logits, results)
