"""The experts on a device: their errors against float64 for `verify`, and their speed for `bench`."""

import functools
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kt_kernel.backends._layer import HybridLayer
from kt_kernel.backends._pools import Pools
from kt_kernel.backends._split import Planner, Split, free_memory
from kt_kernel.base._machine import cpu_name
from kt_kernel.base._printing import size
from kt_kernel.benchmark import _engines
from kt_kernel.benchmark._engines import Batch, Layer
from kt_kernel.benchmark._layer import Sweep, median_seconds, require_right
from kt_kernel.benchmark._shapes import Shape
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import Placement

CHECKED = "output", "input gradient", "routing gradient", "adapter gradients"
_RANK = 8
_TIMED_LAYERS = 8  # so that most find their bytes in neither slot
_PLANNED_LAYERS = 64  # a whole model's, which share the room for resident experts


def open_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # PyTorch's build decides which it raises.
        raise ValueError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from None


def describe(device: torch.device) -> str:
    if not hasattr(api := getattr(torch, device.type, None), "Stream"):
        raise ValueError(f"--device {device} cannot be used: PyTorch has no streams for it")
    name = cpu_name() if device.type == "cpu" else api.get_device_name(device)  # type: ignore[union-attr]
    return f"{device}: {name}, {size(free_memory(device))} free, PyTorch {torch.__version__}"


def _exact(packed: PackedExperts, batch: Batch, factors: Sequence[Tensor]) -> list[Tensor]:
    """The output and the gradients in float64, an expert at a time. `factors` are A and B for each projection."""
    x, weights, *factors = leaves = [one.double().requires_grad_() for one in (batch.x, batch.weights, *factors)]
    grads, output = [torch.zeros_like(leaf) for leaf in leaves], torch.zeros_like(x)

    def project(name: str, rows: Tensor) -> Tensor:
        a, b = own[2 * packed.projections.index(name) :][:2]
        bias = packed.unpack_bias(expert, name) if packed.has_bias else 0
        return rows @ packed.unpack(expert, name).double().T + bias + rows @ a.T @ b.T

    for expert in set(batch.ids.flatten().tolist()) & set(range(packed.num_experts)):
        (tokens, slots), own = torch.where(batch.ids == expert), [factor[expert] for factor in factors]
        inner = [project(name, x[tokens]) for name in packed.projections[:-1]]
        rows = project("down", packed.activation(inner[0], inner[-1])) * weights[tokens, slots, None]
        output.index_add_(0, tokens, rows.detach())
        found = torch.autograd.grad(rows, [x, weights, *own], batch.grad_output[tokens].double())
        for total, part in zip([*grads[:2], *(grad[expert] for grad in grads[2:])], found, strict=True):
            total += part
    return [output, *grads]


def _start(layer: HybridLayer, batch: Batch, factors: Sequence[Tensor], device: torch.device) -> Iterator[Any]:
    """Stops after the forward, and then gives what `_exact` does."""
    x, weights, *factors = leaves = [one.detach().requires_grad_() for one in (batch.x, batch.weights, *factors)]
    pairs = zip(layer.pools.packed.projections, factors[::2], factors[1::2], strict=True)
    loras: dict[str, Any] = {name: Lora(a, b, 1.0) for name, a, b in pairs}
    output = layer(x.to(device), batch.ids.to(device), weights.to(device), Adapters(**loras), "exact", 0.0).cpu()
    yield
    yield [output.detach(), *torch.autograd.grad(output, leaves, batch.grad_output)]


def _errors(found: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    errors = torch.stack(
        [(one - other).norm() / other.norm().clamp(1e-30) for one, other in zip(found, exact, strict=True)]
    )
    return [*errors[:3].tolist(), float(errors[3:].max())]


def layer_errors(model: nn.Module, prompt: Tensor, device: torch.device) -> dict[str, list[list[float]]]:
    """By module, the relative errors in `CHECKED` of the CPU kernels, and then of the device.

    Each layer gets the inputs that it has for `prompt`, and random adapters. Its 2 busiest experts are resident, and
    the next 30 are streamed. All forwards come before the first backward, so that uploads run ahead as in training.
    """
    generator, modules, batches = torch.Generator().manual_seed(0), offloaded_modules(model), {}

    def note(name: str, _: nn.Module, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> None:
        x, ids, weights = (one.flatten(0, -2) for one in (*args, *kwargs.values()))
        grad = torch.randn(x.shape, generator=generator).bfloat16().float()
        batches[name] = Batch(x.bfloat16().float(), ids, weights.float(), grad)

    @functools.cache
    def factor(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator) * 0.5 * shape[-1] ** -0.5).bfloat16()

    for name, module in modules.items():
        module.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
    with torch.no_grad():
        model.eval()(input_ids=prompt)
    started = []
    for name, batch in batches.items():
        count, layer = (packed := modules[name].packed).num_experts, HybridLayer(Pools(modules[name].packed))
        shapes = map(packed.shape_of, packed.projections)
        factors = [one for out, in_ in shapes for one in (factor(count, _RANK, in_), factor(count, out, _RANK))]
        busiest = sorted(range(count), key=lambda expert: -int((batch.ids == expert).sum()))
        layer.use(Split(busiest[:2], busiest[2:32]))
        next(step := _start(layer, batch, factors, device))
        started.append((name, packed, factors, step))
    errors = {}
    for name, packed, factors, step in reversed(started):
        *_, on_cpu = _start(HybridLayer(Pools(packed)), batches[name], factors, torch.device("cpu"))
        exact = _exact(packed, batches[name], factors)
        errors[name] = [_errors(found, exact) for found in (on_cpu, next(step))]
    return dict(reversed(errors.items()))


@dataclass
class DeviceResult:
    """`seconds` are for one layer's forward and backward."""

    shape: str
    tokens: int
    placement: str
    resident: int
    streamed: int
    seconds: float
    error: float


def time_placements(sweep: Sweep, shape: Shape, device: torch.device) -> Iterator[DeviceResult]:
    """The input is on `device` throughout. The experts are on the CPU, all streamed, or split as by "auto"."""
    source, count = Layer(shape, sweep.rank), 1 if device.type == "cpu" else _TIMED_LAYERS
    packed = _engines.pack(source, Placement(max(sweep.threads), max(sweep.pools)), sweep.weights, sweep.products)
    adapters, trained = _engines.trained_adapters(source)

    def step(layers: list[HybridLayer], batch: Batch) -> list[Tensor]:
        x, weights = (one.detach().requires_grad_() for one in (batch.x, batch.weights))
        outputs = [layer(x, batch.ids, weights, adapters, "exact", 0.0) for layer in layers]
        for output in reversed(outputs):
            grad_x, *_ = torch.autograd.grad(output, [x, weights, *trained], batch.grad_output)
        return [outputs[0].detach().cpu(), grad_x.cpu()]  # These copies wait for the device.

    for tokens in sweep.tokens:
        batch = Batch.draw(shape, tokens, torch.bfloat16)
        moved, planner = Batch(*(one.to(device) for one in vars(batch).values())), Planner(_PLANNED_LAYERS)
        for name, split in {"CPU": Split(), "split": None, "device": Split((), range(shape.experts))}.items():
            layers = [HybridLayer(Pools(packed)) for _ in range(count)]
            gc.collect()
            for layer in layers:
                if split is None:
                    layer.planner = planner
                else:
                    layer.use(split)
            if name == "device" and 2 * packed.nbytes > free_memory(device):
                continue
            require_right(error := _engines.relative_error(source, batch, step(layers, moved)), shape, sweep.weights)
            seconds = median_seconds(functools.partial(step, layers, moved), sweep.rounds) / count
            resident, streamed, _ = layers[0].split or Split()
            yield DeviceResult(shape.name, tokens, name, len(resident), len(streamed), seconds, error)
