"""The gated delta layers of Qwen3-Next, Qwen3.5 and their kin, and the KDA layers of Kimi-Linear and its kin."""

from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kt_kernel.models.dense._linear import project_together
from kt_kernel.models.dense._modules import stock_class
from kt_kernel.models.dense._recurrent import (
    Recurrent,
    Tokens,
    calls,
    is_hooked,
    is_stock_part,
    parts_of,
)
from kt_kernel.models.dense._trials import agree, stand_in, trial_values
from kt_kernel.ops.dense._scan import GATES, WIDTH_MULTIPLE
from kt_kernel.ops.dense._threads import Threads

# The layers share no interface, and others with nearly these attributes compute something else.
FAMILIES = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp", "lara_mini")
_SOURCES = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}

_KDA_PARTS = {"q_proj", "k_proj", "v_proj", "b_proj", "conv1d", "forget_gate", "o_norm", "o_proj"}
# KDA's two gates each come from one projection, or from two of low rank.
_OUTPUT_GATES = (("g_proj",), ("g_a_proj", "g_b_proj"))
_FORGET_GATES = (("f_proj",), ("f_a_proj", "f_b_proj"))


def is_delta_layer(module: nn.Module) -> bool:
    return stock_class(module).__module__ in _SOURCES and type(module).__name__.endswith("GatedDeltaNet")


def _gate_of(norm: nn.Module) -> str:
    return getattr(norm, "activation", "silu").replace("swish", "silu")


def _norm_arguments(norm: Any) -> dict[str, Any]:
    return {"norm_weight": norm.weight, "activation": _gate_of(norm), "epsilon": norm.variance_epsilon}


class _Delta(Recurrent):
    part = "delta rule"
    width_names: ClassVar[tuple[str, ...]]  # the attributes that have the widths of a head

    @classmethod
    def has_our_form(cls, layer: Any) -> bool:
        return (
            super().has_our_form(layer)
            and layer.conv1d.bias is None
            and _gate_of(getattr(layer, cls.norm_name)) in GATES
            and all(getattr(layer, name) % WIDTH_MULTIPLE == 0 for name in cls.width_names)
        )


class DeltaRule(_Delta):
    width_names = "head_k_dim", "head_v_dim"

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return is_delta_layer(module) and DeltaRule.has_our_form(module)

    def before_scan(self: Any, hidden_states: Tensor, mask: Tensor | None, cache: Any) -> tuple[Tokens, dict[str, Any]]:
        if hasattr(self, "in_proj_qkv"):
            mixed, gate = self.in_proj_qkv(hidden_states), self.in_proj_z(hidden_states)
            b, a = project_together(self.in_proj_b, self.in_proj_a, hidden_states)
        else:
            mixed, gate = self.in_proj_qkvz(hidden_states), None
            both = self.in_proj_ba(hidden_states).unflatten(-1, (self.num_k_heads, 2, -1))
            b, a = (one.flatten(-2) for one in both.unbind(-2))
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        arguments = _norm_arguments(self.norm) | {"key_heads": self.num_k_heads}
        return Tokens(mixed, gate, log_decay, b.float().sigmoid()), arguments

    def after_scan(self: Any, output: Tensor, mask: Tensor | None) -> Tensor:
        return self.out_proj(output)

    def convolution_inputs(self: Any, tokens: Tokens) -> Tensor:
        if tokens.gate is not None:
            return tokens.mixed
        values = self.value_dim // self.num_k_heads
        parts = tokens.mixed.unflatten(-1, (self.num_k_heads, -1)).split([self.head_k_dim] * 2 + [values] * 2, -1)
        return torch.cat([part.flatten(-2) for part in parts[:3]], -1)


def _projections(module: nn.Module, others: set[str], choices: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """The choice that completes `others` to all of the module's parts, or none."""
    return next((names for names in choices if parts_of(module) == others | set(names)), ())


def _through(module: nn.Module, projections: tuple[str, ...], x: Tensor) -> Tensor:
    for name in projections:
        x = getattr(module, name)(x)
    return x


def _normalises_then_gates(norm: nn.Module, width: int) -> bool:
    (x, gate), weight = 3 * trial_values(2, 2, width), trial_values(width) + 2
    expected = F.rms_norm(x, (width,), weight, 0.25) * getattr(F, _gate_of(norm))(gate)
    attributes = {"weight": weight, "variance_epsilon": 0.25}
    return parts_of(norm) == {"weight"} and agree(
        partial(stand_in(norm, **attributes).forward, x, gate), expected, 1e-4
    )


def _softplus_projections(gate: Any, heads: int, width: int) -> tuple[str, ...]:
    """Those of a forget gate that gives `-exp(A_log) * softplus(projected + dt_bias)`. None for any other gate."""
    names = _projections(gate, {"A_log", "dt_bias"}, _FORGET_GATES)
    if not names or (gate.A_log.numel(), gate.dt_bias.shape) != (heads, (heads * width,)):
        return ()
    x, bias, logs = 3 * trial_values(1, 2, heads * width), trial_values(heads * width).flip(0), trial_values(heads, 1)
    expected = -logs.exp() * F.softplus(x + bias).unflatten(-1, (heads, width))
    attributes = {name: nn.Identity() for name in names} | {"A_log": logs.view(gate.A_log.shape), "dt_bias": bias}
    return names if agree(partial(stand_in(gate, **attributes).forward, x), expected, 1e-4) else ()


class KimiDelta(_Delta):
    """The kernel computes the usual forget gate from its projection, whose result is all that backward then keeps."""

    norm_name = "o_norm"
    width_names = ("head_dim",)
    kernel_output_gate: tuple[str, ...]
    kernel_forget_gate: tuple[str, ...]

    @staticmethod
    def recognises(module: Any) -> bool:
        return (
            calls(module, "causal_conv1d_forward", "chunk_kimi_delta_attention")
            and bool(_projections(module, _KDA_PARTS, _OUTPUT_GATES))
            and KimiDelta.has_our_form(module)
            and _normalises_then_gates(module.o_norm, module.head_dim)
        )

    @classmethod
    def adopt(cls, module: Any, threads: Threads) -> None:
        module.kernel_output_gate = _projections(module, _KDA_PARTS, _OUTPUT_GATES)
        module.kernel_forget_gate = _softplus_projections(module.forget_gate, module.num_heads, module.head_dim)
        super().adopt(module, threads)

    def _fuses_forget_gate(self: Any) -> bool:
        gate = self.forget_gate
        return bool(self.kernel_forget_gate) and is_stock_part(self, gate) and not is_hooked(gate)

    def inner_modules(self: Any) -> list[nn.Module]:
        return super().inner_modules() + [self.forget_gate] * self._fuses_forget_gate()

    def before_scan(self: Any, hidden_states: Tensor, mask: Tensor | None, cache: Any) -> tuple[Tokens, dict[str, Any]]:
        mixed = torch.cat([project(hidden_states) for project in (self.q_proj, self.k_proj, self.v_proj)], -1)
        forget, arguments = self.forget_gate, _norm_arguments(self.o_norm) | {"key_heads": self.num_heads}
        if self._fuses_forget_gate():
            log_decay = _through(forget, self.kernel_forget_gate, hidden_states).unflatten(-1, (self.num_heads, -1))
            scales = -forget.A_log.float().exp().repeat_interleave(self.head_dim)
            arguments["decay_weights"] = torch.stack([scales, forget.dt_bias.float()])
        else:
            log_decay = forget(hidden_states)
        beta = self.b_proj(hidden_states).float().sigmoid()
        return Tokens(mixed, _through(self, self.kernel_output_gate, hidden_states), log_decay, beta), arguments

    def after_scan(self: Any, output: Tensor, mask: Tensor | None) -> Tensor:
        return self.o_proj(output)
