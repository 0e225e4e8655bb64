"""The gradients of the experts' own weights, and their update during backward."""

import copy
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import CONTRACT, Case, assert_all_close, assert_close, assert_same_bits

import kt_kernel
from kt_kernel import _core
from kt_kernel.backends._layer import HybridLayer
from kt_kernel.backends._pools import Pools
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._packed import Activation, PackedExperts
from kt_kernel.ops._trained import Trained

ACTIVATIONS = [
    Activation("silu"),
    Activation("gelu_tanh"),
    Activation("clamped_silu", limit=7.0),
    Activation("clamped_swish", limit=7.0, alpha=1.702),
    Activation("relu2"),
    Activation("softcapped", limit=2.0),
]


def trained_of(case, slots=None, dtype=torch.bfloat16, **form):
    layout = Layout(case.experts, case.hidden, case.intermediate, case.activation, case.has_bias, **form)
    trained = Trained.empty(layout, range(case.experts) if slots is None else slots, dtype)
    for slot in trained.slots:
        for name, weights in case.weights.items():
            trained.store(slot, name, weights[slot])
        for name, biases in case.biases.items():
            trained.store_bias(slot, name, biases[slot])
    trained.stacks = {name: torch.nn.Parameter(stack) for name, stack in trained.stacks.items()}
    return trained


def backward(case, packed, trained):
    x, routing = case.x.clone().requires_grad_(), case.routing.clone().requires_grad_()
    output = HybridLayer(Pools(packed))(x, case.ids, routing, case.adapters(case.lora), "exact", 0.0, trained)
    output.backward(case.grad_output)
    return {"output": output.detach(), "grad_input": x.grad, "grad_routing": routing.grad}


def run(case, packed=None, trained=None):
    trained = trained or trained_of(case)
    results = backward(case, packed or case.pack().empty_bf16(plain=True), trained)
    call, grads = trained.for_call(), [stack.grad for stack in trained.stacks.values()]
    for suffix in ("", "_bias"):
        parts = zip(("gate", "up", "down"), call.by_projection(grads, suffix), strict=True)
        results |= {name + suffix: grad for name, grad in parts if grad is not None}
    return results


def oracle(case, slots=slice(None)):
    leaves = copy.copy(case)
    leaves.weights = {name: tensor.double().requires_grad_() for name, tensor in case.weights.items()}
    leaves.biases = {name: tensor.double().requires_grad_() for name, tensor in case.biases.items()}
    lora = {name: tensor.double() for name, tensor in case.lora.items()}
    leaves._forward(case.x.double(), case.routing.double(), lora, "exact", {}).backward(case.grad_output.double())
    grads = {name: leaf.grad[slots] for name, leaf in leaves.weights.items()}
    return case.oracle() | grads | {f"{name}_bias": leaf.grad[slots] for name, leaf in leaves.biases.items()}


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
def test_each_activation_agrees_with_float64(activation):
    case = Case(hidden=75, intermediate=137, activation=activation, has_bias=True)
    assert_close(run(case), oracle(case))


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("pools", [1, 2, 3])
def test_every_thread_count_gives_the_same_bits(pools):
    case = Case(intermediate=200, tokens=90, has_bias=True)
    first, *others = (run(case, case.pack(threads=threads, pools=pools)) for threads in (pools, 4, 7))
    assert_close(first, oracle(case))
    for other in others:
        assert_same_bits(first, other)


def test_odd_shapes_layouts_and_choices_agree_with_float64():
    pairs = []

    @settings(max_examples=30)
    @given(
        st.integers(9, 200), st.integers(9, 200), st.integers(12, 70), st.sets(st.integers(0, 4), min_size=1), st.data()
    )
    def check(hidden, intermediate, tokens, slots, data):
        bias, transposed, interleaved, wide = (data.draw(st.booleans()) for _ in range(4))
        case, slots = Case(hidden=hidden, intermediate=intermediate, tokens=tokens, has_bias=bias), sorted(slots)
        packed = case.pack(pools=2)
        for tensor in (*case.weights.values(), *case.biases.values()):
            tensor[slots] *= -1  # the packed ones must not be used
        dtype = torch.float32 if wide else torch.bfloat16
        got = run(case, packed, trained_of(case, slots, dtype, transposed=transposed, interleaved=interleaved))
        assert_close(got, want := oracle(case, slots), 2 * CONTRACT)  # a few rows can cancel
        pairs.extend([(got, want)] * bias)

    check()
    assert_all_close(pairs)


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("name", ["int4", "fp8"])
def test_chosen_experts_train_among_quantised_ones(name):
    case = Case(hidden=128, intermediate=192, tokens=60)
    packed = case.pack(FORMATS[name])
    for projection, stack in case.weights.items():
        stack[::2] = torch.stack([packed.unpack(expert, projection) for expert in (0, 2, 4)])
    assert_close(run(case, packed, trained_of(case, [1, 3])), oracle(case, [1, 3]))


@pytest.mark.usefixtures("tier")
def test_one_expert_gets_every_token_and_the_idle_ones_cost_no_product():
    case = Case(top_k=1, tokens=700, has_bias=True)
    case.ids[:] = 3
    with kt_kernel.profile() as profile:
        got = run(case)
    assert_close(got, oracle(case))
    assert not any(got[name][[0, 1, 2, 4]].any() for name in ("gate", "up", "down", "down_bias"))
    assert profile.stages["backward.idle"].flops == 0
    assert 1 <= profile.stages["backward.weights"].flops / (6 * 700 * case.hidden * case.intermediate) < 1.5


def several_waves():
    """The scratch holds about 2,000 of these rows. Expert 1 has more, and expert 2 none."""
    case = Case(experts=4, top_k=1, hidden=12000, intermediate=40, tokens=2200, rank=1, has_bias=True)
    case.ids[:], case.lora = 1, {}
    case.ids[:30], case.ids[30:70] = 0, 3
    return case


@pytest.mark.slow
def test_an_expert_that_spans_waves_agrees_with_float64():
    with kt_kernel.profile() as profile:
        got = run(case := several_waves())
    assert profile.stages["backward.weights"].calls > 1
    assert_close(got, oracle(case))


def idle_expert():
    case = Case(hidden=300, intermediate=137, has_bias=True)
    case.ids[case.ids == 1] = 0
    return case


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (idle_expert, {}),
        (idle_expert, {"slots": [1, 2], "transposed": True, "interleaved": True, "dtype": torch.float32}),
        pytest.param(several_waves, {}, marks=pytest.mark.slow),
    ],
)
def test_the_update_in_backward_ends_on_the_bits_of_the_ordinary_step(make, options):
    case, ends = make(), []
    for in_backward, threads in ((False, 1), (True, 3)):
        packed, trained = case.pack(threads=threads, pools=1), trained_of(case, **options)
        optimizer = kt_kernel.AdamW(trained.stacks.values(), lr=0.01, weight_decay=0.5, in_backward=in_backward)
        for _ in range(2):
            results = backward(case, packed, trained)
            optimizer.step()
            optimizer.zero_grad()
        ends.append(results | trained.stacks)
    assert_same_bits(*ends)
    assert not torch.equal(trained.of("down_proj", 1), trained_of(case, **options).of("down_proj", 1))


@pytest.mark.parametrize(("in_backward", "least", "most"), [(False, 1, 1.3), (True, 0, 0.1)])
def test_the_update_in_backward_holds_no_gradient(in_backward, least, most):
    case = Case(experts=16, hidden=256, intermediate=256, tokens=8)
    packed, trained, case.lora = case.pack(threads=2, pools=1), trained_of(case), {}
    optimizer = kt_kernel.AdamW(trained.stacks.values(), in_backward=in_backward)
    _core.release_recycled_memory()
    before = _core.recycled_memory()["live"]
    backward(case, packed, trained)
    optimizer.step()
    assert least <= (_core.recycled_memory()["peak"] - before) / sum(s.nbytes for s in trained.stacks.values()) < most


def test_weights_that_change_between_forward_and_backward_are_an_error():
    case = Case()
    trained = trained_of(case)
    optimizer = kt_kernel.AdamW(trained.stacks.values())
    run(case, trained=trained)
    output = HybridLayer(Pools(case.pack()))(*case.batch, None, "exact", 0.0, trained)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("slots", "cause"), [((2, 1), "must ascend"), ((1, 5), "below 5"), ((0, 1, 2), "must have shape")]
)
def test_ids_that_do_not_fit_the_stacks_are_refused(slots, cause):
    trained = trained_of(case := Case(), [0, 1])
    trained.slots = slots
    with pytest.raises(ValueError, match=cause):
        run(case, case.pack(), trained)


def test_a_borrowed_stack_lives_until_it_is_replaced():
    experts, stack = PackedExperts(2, 8, 4, plain=True), torch.zeros(2, 4, 8).bfloat16()
    experts.borrow("up", stack)
    storage = weakref.ref(stack.untyped_storage())
    del stack
    assert storage() is not None
    experts.borrow("up", torch.zeros(2, 4, 8).bfloat16())
    assert storage() is None
