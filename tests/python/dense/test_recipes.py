"""Cheap results are computed again in backward, in place of being saved."""

from contextlib import nullcontext

import pytest
import torch
from dense_support import layer_of, normal
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import kt_kernel
from kt_kernel.ops._recipes import recomputing
from kt_kernel.ops.dense._linear import linear
from kt_kernel.ops.dense._threads import Threads
from kt_kernel.ops.dense._tokens import rms_norm

WIDE = 160


def problem():
    torch.manual_seed(0)
    return [normal(*shape).requires_grad_() for shape in ((2, 7, 8), (WIDE, 8), (WIDE,), (3, WIDE), (5, WIDE))]


def block(scope, change, x, widening, norm, first, second):
    """A wide result is normalised, and two layers then read a view of that."""
    with scope():
        normed = change(rms_norm(linear(x, layer_of(widening, None, None, None)), norm, 0.0, 1e-6, Threads(1)))
        return sum(linear(normed, layer_of(one, None, None, None)).float().square().sum() for one in (first, second))


def unchanged(tensor):
    return tensor


def gradients(scope, change=unchanged, run=block):
    loss = run(scope, change, *(inputs := problem()))
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, inputs)])


@pytest.mark.parametrize("scope", [recomputing, nullcontext])
def test_a_result_is_not_saved_and_is_computed_once_more_however_many_ops_read_it(scope):
    shapes = []
    with saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape) or tensor.detach(), unchanged):
        loss = block(scope, unchanged, *problem())
    assert any(shape[0] == 14 and shape[-1] == WIDE for shape in shapes) == (scope is nullcontext)
    with kt_kernel.profile() as profile:
        loss.backward()
    assert [one.calls for name, one in profile.stages.items() if name == "linear.forward"] == [1] * (
        scope is recomputing
    )


@pytest.mark.parametrize(
    "change",
    [unchanged, lambda t: t.mul_(2), lambda t: t[1:], lambda t: t.transpose(0, 1), lambda t: (t[0].zero_(), t)[1]],
    ids=["as it is", "in place", "a part", "transposed", "a view in place"],
)
def test_the_gradients_keep_their_bits_whatever_happens_to_the_result(change):
    assert torch.equal(gradients(recomputing, change), gradients(nullcontext, change))


def test_the_gradients_keep_their_bits_under_checkpointing_and_in_a_second_backward():
    wanted = gradients(nullcontext)
    assert torch.equal(gradients(recomputing, run=lambda *call: checkpoint(block, *call, use_reentrant=False)), wanted)
    loss = block(recomputing, unchanged, *(inputs := problem()))
    for _ in range(2):
        grads = torch.autograd.grad(loss, inputs, retain_graph=True)
        assert torch.equal(torch.cat([one.flatten() for one in grads]), wanted)
