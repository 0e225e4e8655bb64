"""The lean AdamW, against PyTorch's in FP32."""

import copy
import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import clip_grad_norm_ as imported_early

import kt_kernel
from kt_kernel import _core


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def after_steps(make, start, gradients, **options):
    optimizer = make([parameter := torch.nn.Parameter(start.clone())], **options)
    for gradient in gradients:
        parameter.grad = gradient.to(start.dtype)
        optimizer.step()
    return parameter.detach()


def error_of_change(start, gradients, **options):
    ours = after_steps(kt_kernel.AdamW, start, gradients, **options).float() - start
    stock = after_steps(torch.optim.AdamW, start.float(), gradients, **options) - start
    return float((ours - stock).norm() / stock.norm())


@pytest.mark.usefixtures("tier")
@settings(max_examples=15)
@given(st.lists(st.integers(1, 40), max_size=3), st.integers(1, 600), st.booleans())
def test_the_first_step_is_stocks_on_any_shape(leading, columns, transposed):
    start = normal(*leading[:2], columns) if leading != [1] else normal(1)[0]
    start = start.mT if transposed and start.dim() > 1 else start
    options = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 0.3, "weight_decay": 0.7}
    assert error_of_change(start, [normal(*start.shape, seed=1)], **options) < 1e-4


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_many_steps_follow_stock_although_neighbours_differ_a_thousandfold(scale):
    sizes = scale * torch.logspace(-3, 0, 10).repeat(101)
    gradients = [(normal(1010) + normal(1010, seed=step + 1)) * sizes for step in range(60)]
    assert error_of_change(normal(1010), gradients, eps=1e-12) < 0.06  # one step of the coarser code is 6% to 12%


def test_the_second_moment_decays_although_each_step_is_below_its_precision():
    gradients = [torch.full((2048,), 30.0), *[torch.full((2048,), 0.1)] * 1000]
    for gradient in gradients:
        gradient[::256] = 30  # holds the block's exponent
    ours, stock = (
        after_steps(make, torch.zeros(2048), gradients, betas=(0.9, 0.995), weight_decay=0).mean()
        for make in (kt_kernel.AdamW, torch.optim.AdamW)
    )
    assert float(ours) == pytest.approx(float(stock), rel=0.1)  # one that stuck would give a fifth


@pytest.mark.usefixtures("tier")
def test_steps_far_below_bf16s_precision_add_up():
    start, gradients = torch.ones(20000).bfloat16(), [torch.ones(20000)] * 50
    assert after_steps(torch.optim.AdamW, start, gradients, lr=1e-4).equal(start)
    ours = after_steps(kt_kernel.AdamW, start, gradients, lr=1e-4, weight_decay=0)
    assert float(1 - ours.double().mean()) == pytest.approx(50e-4, rel=0.03)


def test_a_zero_gradient_moves_nothing_and_a_nan_shows():
    gradient = normal(512)
    gradient[::2], gradient[301] = 0, math.nan
    start = normal(512, seed=1).bfloat16()
    end = after_steps(kt_kernel.AdamW, start, [gradient] * 5, lr=0.1, weight_decay=0)
    assert end[::2].equal(start[::2])
    assert end.isnan().nonzero().tolist() == [[301]]


def test_the_bits_follow_the_seed_and_not_the_threads():
    start, gradients = normal(3, 700, 300).bfloat16(), [normal(3, 700, 300, seed=1)] * 2
    one, three, other = (after_steps(kt_kernel.AdamW, start, gradients, threads=n, seed=n // 4) for n in (1, 3, 4))
    assert one.equal(three)
    assert not one.equal(other)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(300, 20), torch.nn.Tanh(), torch.nn.Linear(20, 3)).bfloat16()


def take_steps(model, optimizer, count):
    for _ in range(count):
        model(normal(4, 300).bfloat16()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_saved_or_copied_state_goes_on_with_the_same_bits_in_two_bytes_a_parameter(in_backward):
    model = network()
    optimizer = kt_kernel.AdamW(model.parameters(), seed=5, in_backward=in_backward)
    take_steps(model, optimizer, 2)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    copies, loaded = copy.deepcopy((model, optimizer)), copy.deepcopy(model)
    fresh = kt_kernel.AdamW(loaded.parameters(), lr=9, in_backward=not in_backward)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    end = take_steps(model, optimizer, 2)
    assert take_steps(loaded, fresh, 2).equal(end)
    assert take_steps(*copies, 2).equal(end)
    assert sum(s[key].nbytes for s in fresh.state.values() for key in ("codes", "exponents")) < 2.02 * len(end)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda model: model(normal(4, 300).bfloat16()).sum().backward(), "cannot accumulate"),
        (lambda model: (model.zero_grad(), model(normal(4, 300).bfloat16()).sum().backward()), "cannot accumulate"),
        (lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9), "max_grad_norm=0"),
        (lambda model: imported_early(model.parameters(), 1.0), "max_grad_norm=0"),
    ],
)
def test_the_update_in_backward_refuses_accumulation_and_clipping(misuse, cause):
    model = network()
    optimizer = kt_kernel.AdamW(model.parameters(), in_backward=True)
    model(normal(4, 300).bfloat16()).sum().backward()
    with pytest.raises(RuntimeError, match=cause):
        misuse(model)
    assert {state["step"] for state in optimizer.state.values()} == {1}


def test_a_dropped_optimizer_updates_nothing():
    model = network()
    kt_kernel.AdamW(model.parameters(), in_backward=True)
    assert take_steps(model, torch.optim.SGD(model.parameters(), lr=0), 1).equal(
        torch.nn.utils.parameters_to_vector(network().parameters())
    )


@pytest.mark.parametrize(
    "option", [{"lr": -1}, {"lr": math.nan}, {"betas": (0.9, 1)}, {"eps": 0}, {"weight_decay": -1}, {"seed": 0.5}]
)
def test_a_bad_setting_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        kt_kernel.AdamW(network().parameters(), **option)


def test_other_dtypes_other_states_and_too_little_memory_are_refused(monkeypatch):
    with pytest.raises(TypeError, match="float16"):
        after_steps(kt_kernel.AdamW, normal(4).half(), [normal(4)])
    with pytest.raises(ValueError, match="another optimizer's"):
        kt_kernel.AdamW(network().parameters()).load_state_dict(torch.optim.AdamW(network().parameters()).state_dict())
    monkeypatch.setattr(_core, "available_memory", lambda: 20_000)
    kt_kernel.AdamW(network().parameters(), in_backward=True)
    with pytest.raises(MemoryError, match=r"6,083 parameters.* needs 2.44e-05 GB .* 2e-05 GB is available"):
        kt_kernel.AdamW(network().parameters())
