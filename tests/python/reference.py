"""Random layers, and their float64 answers by autograd. Nothing here uses the library's arithmetic."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

from kt_kernel import KTMoEWrapper
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._formats import WeightFormat
from kt_kernel.ops._moe import moe
from kt_kernel.ops._packed import Activation, PackedExperts
from kt_kernel.ops._store import Placement

CONTRACT = 0.006
PROJECTIONS = ("gate", "up", "down")
LORA_NAMES = [f"{projection}_lora_{factor}" for projection in PROJECTIONS for factor in "ab"]


@dataclass
class Case:
    """Signed inputs. Each adapter moves its projection by about half, so a lost term cannot pass."""

    experts: int = 5
    top_k: int = 2
    hidden: int = 72
    intermediate: int = 136
    tokens: int = 37
    rank: int = 6
    seed: int = 0
    scale: float = 2.0
    activation: Activation = field(default_factory=Activation)
    has_bias: bool = False

    def __post_init__(self):
        generator = torch.Generator().manual_seed(self.seed)

        def normal(*size, std=1.0):
            return (torch.randn(size, generator=generator) * std).bfloat16()

        self.weights, self.biases, self.lora = {}, {}, {}
        for name in PROJECTIONS if self.activation.has_gate else PROJECTIONS[1:]:
            out, in_ = (self.hidden, self.intermediate) if name == "down" else (self.intermediate, self.hidden)
            self.weights[name] = normal(self.experts, out, in_, std=in_**-0.5)
            self.lora[f"{name}_lora_a"] = normal(self.experts, self.rank, in_, std=in_**-0.5)
            self.lora[f"{name}_lora_b"] = normal(self.experts, out, self.rank, std=0.5 / self.scale * self.rank**-0.5)
            if self.has_bias:
                self.biases[name] = normal(self.experts, out, std=0.5)
        self.x, self.grad_output = normal(self.tokens, self.hidden), normal(self.tokens, self.hidden)
        logits = torch.randn(self.tokens, self.experts, generator=generator)
        top, self.ids = logits.topk(self.top_k)
        self.routing = top.softmax(-1)

    @property
    def batch(self):
        return self.x, self.ids, self.routing

    def pack(self, weight_format=None, products="auto", **placement):
        sizes = self.experts, self.hidden, self.intermediate
        packed = PackedExperts(
            *sizes,
            activation=self.activation,
            has_bias=self.has_bias,
            placement=Placement(**placement),
            weight_format=weight_format or WeightFormat(),
            products=products,
        )
        for expert in range(self.experts):
            for name, weight in self.weights.items():
                packed.store(expert, name, weight[expert])
            for name, bias in self.biases.items():
                packed.store_bias(expert, name, bias[expert])
        return packed

    def unloaded_wrapper(self, **options):
        options = {"lora_rank": self.rank, "lora_alpha": self.scale * self.rank} | options
        return KTMoEWrapper(0, self.experts, self.top_k, self.hidden, self.intermediate, **options)

    def wrapper(self, buffers=False, **options):
        """With `buffers`, in the twelve-tensor form; they are left in `self.buffers`, full of NaN."""
        wrapper = self.unloaded_wrapper(**options)
        wrapper.load_weights_from_tensors(*self.weights.values(), torch.arange(self.experts))
        self.buffers = {f"grad_{name}": torch.full_like(t, torch.nan) for name, t in self.lora.items() if buffers}
        wrapper.init_lora_weights(*self.lora.values(), *self.buffers.values())
        return wrapper

    def step(self, wrapper):
        """A forward and backward of a twelve-tensor wrapper, named like `oracle`'s results."""
        output = wrapper.forward(*self.batch)
        grad_input, grad_routing = wrapper.backward(self.grad_output)
        buffers = {name: buffer.clone() for name, buffer in self.buffers.items()}
        return {"output": output, "grad_input": grad_input, "grad_routing": grad_routing} | buffers

    def differentiate(self, forward, dtype=None):
        """The results of `forward(x, routing, lora)`, on fresh leaves."""
        leaves = {"input": self.x, "routing": self.routing, **self.lora}
        leaves = {name: t.detach().to(dtype or t.dtype).requires_grad_() for name, t in leaves.items()}
        output = forward(leaves["input"], leaves["routing"], {name: leaves[name] for name in self.lora})
        grads = torch.autograd.grad(
            output, list(leaves.values()), self.grad_output.to(output.dtype), materialize_grads=True
        )
        return {"output": output.detach()} | {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}

    def adapters(self, lora):
        pairs = {name: (lora.get(f"{name}_lora_a"), lora.get(f"{name}_lora_b")) for name in PROJECTIONS}
        return Adapters(**{name: Lora(a, b, self.scale) for name, (a, b) in pairs.items() if a is not None})

    def run(self, packed, **options):
        return self.differentiate(lambda x, w, lora: moe(packed, x, self.ids, w, self.adapters(lora), **options))

    def oracle(self, rule="exact", masks=None):
        """`masks` maps a projection to dropout's factors, [tokens, top_k, in]."""
        return self.differentiate(lambda x, w, lora: self._forward(x, w, lora, rule, masks or {}), torch.float64)

    def _forward(self, x, routing, lora, rule, masks):
        def project(name, expert, rows, where):
            result = rows @ self.weights[name][expert].double().T
            if self.has_bias:
                result = result + self.biases[name][expert]
            if f"{name}_lora_a" not in lora:
                return result
            source = rows.detach() if rule == "contract" and name == "down" else rows
            source = source * masks[name][where] if name in masks else source
            term = self.scale * (source @ lora[f"{name}_lora_a"][expert].T) @ lora[f"{name}_lora_b"][expert].T
            return result + (term.detach() if rule == "skip" else term)

        output = x * 0
        for expert in range(self.experts):
            where = torch.where(self.ids == expert)
            rows = x[where[0]]
            gate = project("gate", expert, rows, where) if self.activation.has_gate else None
            hidden = activate(self.activation, gate, project("up", expert, rows, where))
            output = output.index_add(0, where[0], project("down", expert, hidden, where) * routing[where][:, None])
        return output


def activate(activation, gate, up):
    if activation.kind == "relu2":
        return up.relu().square()
    if activation.kind == "gelu_tanh":
        return F.gelu(gate, approximate="tanh") * up
    limit, up_limit = activation.limit, activation.up_limit
    if activation.kind == "softcapped":
        return limit * torch.tanh(gate / limit) * torch.sigmoid(gate) * up_limit * torch.tanh(up / up_limit)
    gate, up = gate.clamp(max=limit), up.clamp(-up_limit, up_limit)
    if activation.kind == "clamped_swish":
        return (up + 1) * gate * torch.sigmoid(activation.alpha * gate)
    return F.silu(gate) * up


def relative_errors(*pairs):
    """Relative L2 errors of each result, pooled over (got, want) pairs."""
    errors = {}
    for name in pairs[0][0]:
        assert all(got[name].shape == want[name].shape for got, want in pairs), name
        error = sum((got[name].double() - want[name]).square().sum() for got, want in pairs)
        size = sum(want[name].square().sum() for _, want in pairs)
        errors[name] = 0.0 if error == 0 else float((error / size).sqrt())
    return errors


def assert_close(got, want, tolerance=CONTRACT):
    assert_all_close([(got, want)], tolerance)


def assert_all_close(pairs, tolerance=CONTRACT):
    wrong = {name: error for name, error in relative_errors(*pairs).items() if not error <= tolerance}
    assert not wrong, f"relative errors above {tolerance}: {wrong}"


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert not [name for name in first if not torch.equal(first[name], second[name])]
