"""Shared by the tests of the dense ops. The reference is PyTorch's autograd in float64."""

import torch

from kt_kernel.ops.dense._linear import Layer

BF16 = torch.bfloat16


def normal(*shape, std=1.0, dtype=BF16):
    return (std * torch.randn(shape)).to(dtype)


def differentiate(function, inputs, trained=None, dtype=None):
    """The result of `function(**inputs)`, and the gradients of a seeded projection of it."""
    leaves = {name: t if t is None else t.detach().to(dtype or t.dtype) for name, t in inputs.items()}
    names = [name for name in trained or leaves if leaves[name] is not None]
    for name in names:
        leaves[name].requires_grad_()
    result = function(**leaves)
    result.backward(torch.randn(result.shape, generator=torch.Generator().manual_seed(5)).to(BF16).to(result.dtype))
    return {"result": result.detach()} | {name: leaves[name].grad for name in names}


def linear_inputs(rows, features, outputs, rank, has_bias=False):
    """The adapter's term is about as large as the weight's."""
    return {
        "x": normal(rows, features),
        "weight": normal(outputs, features, std=features**-0.5),
        "bias": normal(outputs) if has_bias else None,
        "a": normal(rank, features, std=features**-0.5, dtype=torch.float32) if rank else None,
        "b": normal(outputs, rank, std=rank**-0.5, dtype=torch.float32) if rank else None,
    }


def layer_of(weight, bias, a, b, threads=1, dropout=0.0, seed=None, dtype=BF16):
    return Layer(weight, bias, a, b, seed, 1.5, dropout, dtype, [threads, 0])


def linear_reference(x, weight, bias, a, b, kept=1):
    y = torch.nn.functional.linear(x, weight, bias)
    return y if a is None else y + 1.5 * (x * kept) @ a.T @ b.T
