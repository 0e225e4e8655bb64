"""`KTMoEWrapper`: one layer's routed experts, with kt-kernel's training interface."""

import math
import operator
import os
import threading
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kt_kernel import _core
from kt_kernel.backends._layer import HybridLayer, State
from kt_kernel.backends._overlap import Overlap
from kt_kernel.backends._pools import Pools
from kt_kernel.base._machine import fit_torch_to_quota
from kt_kernel.ops import _step
from kt_kernel.ops._adapters import Adapters
from kt_kernel.ops._formats import checked_products
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import Placement
from kt_kernel.ops._tensors import CORE_DTYPES, as_core_float, empty_like, require_host_tensor, restored
from kt_kernel.wrapper._bound_adapters import LORA_NAMES, BoundAdapters, bind_adapters
from kt_kernel.wrapper._methods import parse_method

_Gradients = tuple[Tensor, Tensor | dict[str, Tensor]]


class _Record(NamedTuple):
    """A forward that awaits its backward."""

    layer: HybridLayer
    state: State
    bound: BoundAdapters | None
    x_shape: torch.Size
    x_dtype: torch.dtype
    routing_shape: torch.Size


def _count(name: str, value: Any, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def _exact_by_default() -> bool:
    if (value := os.environ.get("KT_EXACT_BACKWARD") or "1") not in ("0", "1"):
        raise ValueError(f"KT_EXACT_BACKWARD must be 0 or 1, not {value!r}")
    return value == "1"


def _resident_slots(num_experts: int, mask: Tensor | None, count: int | None) -> list[int]:
    if (count := _count("num_gpu_experts", count or 0)) > num_experts:
        raise ValueError(f"num_gpu_experts must be at most num_experts={num_experts}, not {count}")
    if mask is None:
        return list(range(count))
    flags = torch.as_tensor(mask, device="cpu")
    if flags.shape != (num_experts,) or not set(flags.tolist()) <= {0, 1}:
        raise ValueError(f"gpu_experts_mask must hold True or False for each of the {num_experts} experts")
    slots = flags.nonzero().flatten().tolist()
    if count not in (0, len(slots)):
        raise ValueError(f"num_gpu_experts is {count}, but gpu_experts_mask marks {len(slots)} experts")
    return slots


class KTMoEWrapper:
    """Frozen SiLU experts with LoRA adapters, on the CPU. docs/api.md describes every argument and call."""

    def __init__(
        self,
        layer_idx: int,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        moe_intermediate_size: int,
        gpu_experts_mask: Tensor | None = None,
        cpuinfer_threads: int | None = None,
        threadpool_count: int | None = None,
        weight_path: str | None = None,
        chunked_prefill_size: int | None = None,
        *,
        method: str = "AMXBF16_SFT",
        mode: str = "sft",
        numa_nodes: Sequence[int] | None = None,
        num_gpu_experts: int | None = None,
        lora_rank: int | None = None,
        lora_alpha: float = 32.0,
        lora_dropout: float | None = None,
        max_cache_depth: int | None = 1,
        group_size: int | None = None,
        zero_point: bool | None = None,
        exact_backward: bool | None = None,
        products: str = "auto",
    ) -> None:
        if mode != "sft":
            raise NotImplementedError(f"mode={mode!r} is not built: this library trains, with mode='sft'")
        self.layer_idx = _count("layer_idx", layer_idx)
        self.num_experts = _count("num_experts", num_experts, 1)
        self.num_experts_per_tok = _count("num_experts_per_tok", num_experts_per_tok, 1)
        self.hidden_size = _count("hidden_size", hidden_size, 1)
        self.moe_intermediate_size = _count("moe_intermediate_size", moe_intermediate_size, 1)
        _count("chunked_prefill_size", chunked_prefill_size or 0)  # a hint: scratch grows with the batch
        self._resident_slots = _resident_slots(self.num_experts, gpu_experts_mask, num_gpu_experts)
        self._weight_format, self._skips_lora = parse_method(method, group_size, zero_point)
        self._products = checked_products(products)
        self._weight_path = weight_path
        nodes = numa_nodes if isinstance(numa_nodes, Iterable) else [numa_nodes] if numa_nodes else []
        self._placement = Placement(
            _count("cpuinfer_threads", cpuinfer_threads or 0),
            _count("threadpool_count", threadpool_count or 0),
            tuple(_count("an entry of numa_nodes", node) for node in nodes),
        )
        _core.describe_machine(self._placement.threads, self._placement.pools, self._placement.numa_nodes)
        self._rank = None if lora_rank is None else _count("lora_rank", lora_rank)
        if self._rank != 0 and not (isinstance(lora_alpha, Real) and math.isfinite(lora_alpha)):
            raise ValueError(f"lora_alpha must be a finite number, not {lora_alpha!r}")
        self._alpha = lora_alpha
        self._dropout = float(lora_dropout or 0)
        if not 0 <= self._dropout < 1:
            raise ValueError(f"lora_dropout must be at least 0 and below 1, not {lora_dropout}")
        self._max_cache_depth = 1 if max_cache_depth is None else _count("max_cache_depth", max_cache_depth)
        self._exact_backward = None if exact_backward is None else bool(exact_backward)
        self._follows_contract = not (_exact_by_default() if exact_backward is None else exact_backward)
        fit_torch_to_quota()

        self.gate_proj: Tensor | None = None
        self.up_proj: Tensor | None = None
        self.down_proj: Tensor | None = None
        self.training = True
        self._layer: HybridLayer | None = None
        self._bound: BoundAdapters | None = None
        self._records: list[_Record] = []
        self._in_flight: tuple[str, Overlap[Any]] | None = None
        self._lock = threading.Lock()

    # Weights

    def load_weights(self, physical_to_logical_map_cpu: Tensor | Sequence[int] | None = None) -> None:
        """Pack `gate_proj`, `up_proj` and `down_proj` and let go of them, or read this layer from `weight_path`."""
        if self.gate_proj is not None and self.up_proj is not None and self.down_proj is not None:
            self.load_weights_from_tensors(self.gate_proj, self.up_proj, self.down_proj, physical_to_logical_map_cpu)
            return
        unset = [name for name in ("gate_proj", "up_proj", "down_proj") if getattr(self, name) is None]
        if len(unset) < 3 or not self._weight_path:
            raise RuntimeError(f"no weights to load: set {', '.join(unset)} first, or set none and give a weight_path")
        # This imports the Hub's client, which reads its environment only once, and the command has yet to set that.
        from kt_kernel.checkpoint._open import load_layer

        sources = self._source_of_slot(physical_to_logical_map_cpu)
        experts = self._reserve()
        load_layer(experts, self._weight_path, self.layer_idx, sources)
        self._layer = HybridLayer(Pools(experts), self._resident_slots)

    def load_weights_from_tensors(
        self,
        gate_proj: Tensor,
        up_proj: Tensor,
        down_proj: Tensor,
        physical_to_logical_map_cpu: Tensor | Sequence[int] | None = None,
    ) -> None:
        """Gate and up are [E, I, H] and down is [E, H, I]. Slot p gets the expert that the map has at p."""
        sources = self._source_of_slot(physical_to_logical_map_cpu)
        experts = self._reserve()
        stacks = dict(zip(experts.projections, (gate_proj, up_proj, down_proj), strict=True))
        for projection, stack in stacks.items():
            require_host_tensor(f"{projection}_proj", stack)
            count = self.num_experts if physical_to_logical_map_cpu is None or not stack.dim() else len(gate_proj)
            if stack.shape != (shape := (count, *experts.shape_of(projection))):
                raise ValueError(f"{projection}_proj must have shape {list(shape)}, not {list(stack.shape)}")
        if max(sources) >= len(gate_proj):
            raise ValueError(f"the map names expert {max(sources)}, but gate_proj holds {len(gate_proj)} experts")
        for slot, source in enumerate(sources):
            for projection, stack in stacks.items():
                experts.store(slot, projection, stack[source])
        self._layer = HybridLayer(Pools(experts), self._resident_slots)
        self.gate_proj = self.up_proj = self.down_proj = None

    def _reserve(self) -> PackedExperts:
        return PackedExperts(
            self.num_experts,
            self.hidden_size,
            self.moe_intermediate_size,
            placement=self._placement,
            weight_format=self._weight_format,
            products=self._products,
        )

    def _source_of_slot(self, mapping: Tensor | Sequence[int] | None) -> list[int]:
        if mapping is None:
            return list(range(self.num_experts))
        entries = torch.as_tensor(mapping, device="cpu").reshape(-1).tolist()
        sources = [_count("an entry of the map", entry) for entry in entries]
        if len(sources) != self.num_experts:
            raise ValueError(
                f"the map must name an expert for each of the {self.num_experts} slots, not {len(sources)}"
            )
        return sources

    # Adapters

    def init_lora_weights(
        self,
        gate_lora_a: Tensor | None,
        gate_lora_b: Tensor | None,
        up_lora_a: Tensor | None,
        up_lora_b: Tensor | None,
        down_lora_a: Tensor | None,
        down_lora_b: Tensor | None,
        grad_gate_lora_a: Tensor | None = None,
        grad_gate_lora_b: Tensor | None = None,
        grad_up_lora_a: Tensor | None = None,
        grad_up_lora_b: Tensor | None = None,
        grad_down_lora_a: Tensor | None = None,
        grad_down_lora_b: Tensor | None = None,
    ) -> None:
        """Each A is [E, r, in] and each B [E, out, r]. They are not copied: every call reads their current values."""
        if self._rank == 0:
            raise ValueError("this layer was built with lora_rank=0, so it takes no adapters")
        bound = bind_adapters(
            (gate_lora_a, gate_lora_b, up_lora_a, up_lora_b, down_lora_a, down_lora_b),
            (grad_gate_lora_a, grad_gate_lora_b, grad_up_lora_a, grad_up_lora_b, grad_down_lora_a, grad_down_lora_b),
            (self.num_experts, self.hidden_size, self.moe_intermediate_size),
            self._rank,
            self._alpha,
        )
        if bound.gradient_buffers is not None and self._exact_backward is False:
            raise ValueError("backward into gradient buffers is always exact, so exact_backward=False cannot apply")
        self._bound = bound

    def update_lora_weights(self) -> None:
        """There is nothing to refresh."""

    def train(self, mode: bool = True) -> "KTMoEWrapper":
        """Whether `lora_dropout` applies."""
        self.training = mode
        return self

    def eval(self) -> "KTMoEWrapper":
        return self.train(False)

    # Steps

    def __call__(self, hidden_states: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """The autograd form: gradients reach `hidden_states`, `weights` and the adapters."""
        layer, adapters = self._require_ready(expert_ids)
        rule: _step.Rule = "skip" if self._skips_lora else "exact"
        return layer(hidden_states, expert_ids, weights, adapters, rule, self._dropout * self.training)

    def forward(
        self, hidden_states: Tensor, expert_ids: Tensor, weights: Tensor, save_for_backward: bool = True
    ) -> Tensor:
        """The output, outside autograd. The saved state goes on a stack that `backward` pops."""
        return self._start_forward(hidden_states, expert_ids, weights, save_for_backward, detached=False).result()

    def backward(self, grad_output: Tensor) -> _Gradients:
        """For the latest saved forward: `(grad_input, {"grad_gate_lora_a": ..., ...})`.

        With gradient buffers, or no adapters, it overwrites the buffers and gives `(grad_input, grad_routing_weights)`.
        """
        return self._start_backward(grad_output, detached=False).result()

    def submit_forward(
        self, hidden_states: Tensor, expert_ids: Tensor, weights: Tensor, save_for_backward: bool = True
    ) -> None:
        step = self._start_forward(hidden_states, expert_ids, weights, save_for_backward, detached=True)
        self._in_flight = "forward", step

    def sync_forward(self) -> Tensor:
        return self._sync("forward", "submit_forward")

    def submit_backward_async(self, grad_output: Tensor) -> None:
        self._in_flight = "backward", self._start_backward(grad_output, detached=True)

    def sync_backward(self) -> _Gradients:
        return self._sync("backward", "submit_backward_async")

    def clear_saved(self) -> None:
        """Forget the saved forwards whose backward will never come."""
        self._require_idle()
        self._records.clear()

    def _require_ready(self, expert_ids: Tensor) -> tuple[HybridLayer, Adapters]:
        if self._layer is None:
            raise RuntimeError("the weights are not loaded: call load_weights or load_weights_from_tensors first")
        if self._bound is None and self._rank:
            raise RuntimeError(f"lora_rank={self._rank}, but there are no adapters: call init_lora_weights first")
        if isinstance(expert_ids, Tensor) and expert_ids.shape[-1:] != (self.num_experts_per_tok,):
            wanted = f"[tokens, num_experts_per_tok={self.num_experts_per_tok}]"
            raise ValueError(f"expert_ids must be {wanted}, not {list(expert_ids.shape)}")
        return self._layer, self._bound.adapters if self._bound else Adapters()

    def _require_idle(self) -> None:
        if self._in_flight is not None:
            raise RuntimeError(f"a submitted {self._in_flight[0]} is in flight: call sync_{self._in_flight[0]} first")

    def _sync(self, kind: str, submit: str) -> Any:
        if self._in_flight is None or self._in_flight[0] != kind:
            raise RuntimeError(f"sync_{kind} has nothing to wait for: call {submit} first")
        _, call = self._in_flight
        call.wait()
        self._in_flight = None
        return call.result()

    def _require_room(self) -> None:
        if len(self._records) >= self._max_cache_depth:
            raise RuntimeError(
                f"{len(self._records)} forwards already await their backward, and max_cache_depth="
                f"{self._max_cache_depth}: call backward or clear_saved, or pass save_for_backward=False"
            )

    def _start_forward(self, x: Tensor, ids: Tensor, weights: Tensor, saves: bool, detached: bool) -> Overlap[Tensor]:
        """The caller may reuse its tensors once it has the result or, if `detached`, at once."""
        self._require_idle()
        layer, adapters = self._require_ready(ids)
        if saves:
            self._require_room()
        inputs = _step.normalise(self.hidden_size, x, ids, weights)
        dropout = self._dropout if self.training and saves else 0.0
        call = _step.Call(*inputs, *adapters.flatten(), dropout, _step.draw_seed(dropout))
        bound = self._bound

        def finish(output: Tensor, state: State) -> Tensor:
            if saves:
                with self._lock:
                    self._require_room()
                    self._records.append(_Record(layer, state, bound, x.shape, x.dtype, weights.shape))
            return restored(output, x.shape, x.dtype)

        return layer.start_forward(call, saves, copies=saves or detached, detached=detached).then(finish)

    def _start_backward(self, grad_output: Tensor, detached: bool) -> Overlap[_Gradients]:
        self._require_idle()
        if not self._records:
            raise RuntimeError("backward has no saved forward: call forward with save_for_backward=True first")
        record = self._records[-1]
        call, buffers = record.state.call, record.bound.gradient_buffers if record.bound else None
        grad = as_core_float("grad_output", grad_output, any_device=True)
        if grad.shape not in (record.x_shape, call.x.shape):
            raise ValueError(f"grad_output must have the output's shape {list(record.x_shape)}, not {list(grad.shape)}")
        rows = grad if grad.dim() == 2 else grad.reshape(call.x.shape)
        returns_dict = record.bound is not None and buffers is None
        rule = "skip" if self._skips_lora else "contract" if self._follows_contract and returns_dict else "exact"
        grads = [
            buffer if buffer is not None and buffer.dtype in CORE_DTYPES else None if t is None else empty_like(t)
            for t, buffer in zip(call.adapters, buffers or [None] * len(LORA_NAMES), strict=True)
        ]

        def finish(grad_x: Tensor, grad_weights: Tensor) -> _Gradients:
            with self._lock:
                self._records = [other for other in self._records if other is not record]
            grad_x = restored(grad_x, record.x_shape, record.x_dtype)
            if record.bound and returns_dict:
                found = zip(LORA_NAMES, grads, record.bound.tensors, strict=True)
                return grad_x, {
                    f"grad_{name}": g.to(t.dtype) for name, g, t in found if g is not None and t is not None
                }
            for buffer, computed in zip(buffers or (), grads, strict=False):
                if buffer is not None and computed is not None and computed is not buffer:
                    buffer.detach().copy_(computed)
            return grad_x, restored(grad_weights, record.routing_shape, torch.float32)

        return record.layer.start_backward(record.state, rows, rule, grads, detached).then(finish)
