"""The norm by which gradients are clipped, against float64. The functions are imported by name, before any model."""

import math
import time

import pytest
import torch
from hf_support import offloaded
from torch.nn.utils import clip_grad_norm_, get_total_norm


@pytest.fixture(scope="module", autouse=True)
def _with_a_model():
    offloaded()


def stack_with_gradient(shape, dtype):
    """Each expert has the same gradient. Returns the first one's too."""
    stack = torch.nn.Parameter(torch.empty(shape, dtype=dtype).mT)
    first = torch.randn(stack.shape[1:], generator=torch.Generator().manual_seed(0)).to(dtype)
    stack.grad = torch.empty_like(stack).copy_(first)
    return stack, first.double()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(33, 1001, 1023), pytest.param((128, 1536, 2048), marks=pytest.mark.slow)], ids=str)
def test_a_large_stack_is_clipped_by_its_true_norm(shape, dtype):
    stack, first = stack_with_gradient(shape, dtype)
    expected = float(first.norm()) * math.sqrt(len(stack))
    assert float(clip_grad_norm_(stack, 1.0)) == pytest.approx(expected, rel=1e-5)
    assert float(stack.grad[-1].double().norm()) * math.sqrt(len(stack)) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf, "inf"])
def test_every_order_spans_large_small_and_mixed_tensors(order):
    tensors = [torch.randn(5, 300, 301).bfloat16()[:, ::2], torch.randn(1 << 18), torch.tensor([9.0, -7.0])]
    expected = torch.cat([one.double().flatten() for one in tensors]).norm(float(order))
    assert float(get_total_norm(iter(tensors), norm_type=order)) == pytest.approx(float(expected), rel=1e-4)


def test_a_gradient_that_is_not_finite_is_still_an_error_on_request():
    stack, _ = stack_with_gradient((3, 300, 301), torch.bfloat16)
    stack.grad[2, -1, -1] = math.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(stack, 1.0, error_if_nonfinite=True)


def test_the_threads_share_the_work():
    stack, _ = stack_with_gradient((32, 1024, 1024), torch.float32)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        process, thread = time.process_time(), time.thread_time()
        get_total_norm(stack.grad)
        process, thread = time.process_time() - process, time.thread_time() - thread
    finally:
        torch.set_num_threads(before)
    assert thread < 0.8 * process
