"""A layer with inputs on a device and some experts resident there, against float64 autograd."""

import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import CONTRACT, Case, assert_all_close, assert_close, assert_same_bits
from torch.utils.checkpoint import checkpoint

from kt_kernel.backends import _device, _transfer
from kt_kernel.backends._layer import HybridLayer
from kt_kernel.backends._pools import Pools
from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._packed import Activation

NONE, SOME, ALL = (), (3, 1), (0, 1, 2, 3, 4)


def layer_of(case, resident):
    return HybridLayer(Pools(case.pack(threads=1)), resident)


def run(case, layer, device, rule="exact", dropout=0.0, adapters=None, dtype=None, around=lambda f, *a: f(*a)):
    def forward(x, routing, lora):
        inputs = x.to(device), case.ids.to(device), routing.to(device)
        output = around(layer, *inputs, (adapters or case.adapters)(lora), rule, dropout)
        assert (output.device, output.dtype) == (device, x.dtype)
        return output.cpu()

    torch.manual_seed(5)
    return case.differentiate(forward, dtype)


@pytest.mark.parametrize("rule", ["exact", "skip", "contract"])
@pytest.mark.parametrize("resident", [NONE, SOME, ALL])
def test_no_some_and_all_experts_resident_give_the_whole_layers_results(resident, rule, device):
    case = Case()
    assert_close(run(case, layer_of(case, resident), device, rule), case.oracle(rule))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_without_residents_a_device_gets_the_hosts_bits(dtype, device):
    case = Case()
    layer = layer_of(case, NONE)
    assert_same_bits(run(case, layer, device, dtype=dtype), run(case, layer, torch.device("cpu"), dtype=dtype))


@pytest.mark.parametrize(
    "activation",
    [
        Activation("gelu_tanh"),
        Activation("clamped_silu", 9.0),
        Activation("clamped_swish", 9.0, 1.702),
        Activation("relu2"),
        Activation("softcapped", 2.0, own_up_limit=3.0),
    ],
    ids=lambda activation: activation.kind,
)
def test_residents_have_every_activation_and_biases(activation, device):
    case = Case(activation=activation, has_bias=True)
    assert_close(run(case, layer_of(case, SOME), device), case.oracle())


def test_residents_clamp(device):
    case = Case(activation=Activation("clamped_swish", 0.5, 1.702))
    assert_close({"output": run(case, layer_of(case, ALL), device)["output"]}, case.oracle())


@pytest.mark.parametrize("interleaved", [False, True])
def test_residents_take_a_fused_adapter_and_the_pools_dropout_mask(interleaved, device):
    case = Case()

    def fused(lora):
        halves = torch.stack([lora["gate_lora_b"], lora["up_lora_b"]], dim=2 if interleaved else 1)
        gate_up = Lora(lora["gate_lora_a"], halves.flatten(1, 2), 1.5)
        return Adapters(down=case.adapters(lora).down, gate_up=gate_up, interleaved=interleaved)

    for adapters in (fused, case.adapters):
        none, *others = (
            run(case, layer_of(case, r), device, dropout=0.4, adapters=adapters) for r in (NONE, SOME, ALL)
        )
        for result in others:
            assert_close(result, none, 2 * CONTRACT)  # neither is exact
        with pytest.raises(AssertionError):
            assert_close(run(case, layer_of(case, ALL), device, adapters=adapters), none, 0.05)


def test_any_routing_choice_and_grouping_gives_the_layer(device, monkeypatch):
    pairs = []

    @settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.integers(0, 4), unique=True), st.integers(0, 30), st.integers(0, 40), st.integers(0, 99))
    def check(resident, tokens, rows_of_a_group, seed):
        case = Case(hidden=24, intermediate=40, tokens=tokens, top_k=3, seed=seed)
        # With "not here" ids, an expert twice in a token, and a projection without an adapter.
        case.ids = torch.randint(-1, 6, case.ids.shape, generator=torch.Generator().manual_seed(seed))
        left_out = ["gate", "up", "down", "none"][seed % 4]
        case.lora = {name: factor for name, factor in case.lora.items() if not name.startswith(left_out)}
        monkeypatch.setattr(_device, "_GROUP_ELEMENTS", 40 * rows_of_a_group)
        got, want = run(case, layer_of(case, resident), device), case.oracle()
        assert_close(got, want, 0.05)
        pairs.append(({name: got[name] for name in ("output", "grad_input", "grad_routing")}, want))

    check()
    assert_all_close(pairs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(reentrant, device):
    case = Case()
    layer, results = layer_of(case, SOME), []
    for around in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        x, lora = case.x.clone().requires_grad_(), {name: t.clone().requires_grad_() for name, t in case.lora.items()}
        torch.manual_seed(0)
        routing = case.ids.to(device), case.routing.to(device)
        output = around(lambda x: layer(x.to(device), *routing, case.adapters(lora), "exact", 0.2), x)  # noqa: B023
        output.backward(case.grad_output.to(device))
        results.append({"x": x.grad} | {name: t.grad for name, t in lora.items()})
    assert_same_bits(*results)


def test_a_nan_stays_in_its_token_and_an_idle_resident_gets_zero(device):
    case = Case()
    case.ids = case.ids.where(case.ids != 3, 0)
    case.ids[0], case.x[0] = torch.tensor([1, 2]), torch.nan
    got = run(case, layer_of(case, (0, 1, 3, 4)), device)
    for name in ("output", "grad_input", "grad_routing"):
        assert got[name].isnan().any(1).tolist() == [True] + [False] * (case.tokens - 1)
    assert got["grad_up_lora_a"].isnan().flatten(1).any(1).tolist() == [False, True, True, False, False]
    assert not got["grad_up_lora_a"][3].any()


def test_a_bad_id_names_its_token_and_the_layer_works_afterwards(device):
    case, bad = Case(), Case()
    layer = layer_of(case, SOME)
    bad.ids[7, 1] = 6
    with pytest.raises(ValueError, match="token 7"):
        run(bad, layer, device)
    assert_close(run(case, layer, device), case.oracle())


def test_residents_first_used_in_inference_mode_can_train(device):
    case = Case()
    layer = layer_of(case, SOME)
    with torch.inference_mode():
        layer(*(t.to(device) for t in case.batch), case.adapters(case.lora), "exact", 0.0)
    assert_close(run(case, layer, device), case.oracle())


def test_autocast_changes_no_bit(device):
    if device.type == "mock":
        pytest.skip("the mock device has no autocast")
    case = Case()
    layer = layer_of(case, SOME)
    expected = run(case, layer, device)
    with torch.autocast(device.type, torch.float16):
        assert_same_bits(run(case, layer, device), expected)


def test_the_hottest_are_the_most_routed_and_cannot_change_within_a_step(device):
    case = replace(Case(), tokens=6)
    case.ids = torch.tensor([[4, 2], [4, 2], [4, 2], [4, 0], [-1, 5], [-1, 5]])
    layer = layer_of(case, (0, 1))
    output = layer(case.x.to(device).requires_grad_(), case.ids, case.routing, Adapters(), "exact", 0.0)
    layer.choose()
    assert layer.split.resident == (4, 2)
    with pytest.raises(RuntimeError, match="changed between a forward and its backward"):
        output.sum().backward()


def test_a_trace_shows_both_halves_at_once(device, monkeypatch):
    """Each half waits for the other to have begun, so running them in turn would fail whatever the machine's load."""
    run(Case(), layer_of(Case(), SOME), device)  # The check at first use runs its halves in turn.
    meeting = threading.Barrier(2, timeout=60)

    def meet_in(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (meeting.wait(), original(*arguments))[1])

    for owner in (Pools, _device.DevicePass):
        meet_in(owner, "forward")
        meet_in(owner, "backward")
    try:
        all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    except TypeError:
        pytest.skip("this PyTorch cannot trace other threads")
    case = Case()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], experimental_config=all_threads) as p:
        run(case, layer_of(case, SOME), device)
    spans = {event.name: event.time_range for event in p.events()}
    for step in ("forward", "backward"):
        host, resident = spans[f"kt_moe::{step}.host"], spans[f"kt_moe::{step}.resident"]
        assert max(host.start, resident.start) < min(host.end, resident.end)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_buffers_are_pinned_and_reused_but_never_while_a_copy_is_queued():
    device, addresses = torch.device("cuda:0"), set()
    for _ in range(10):
        buffer = _transfer.to_host(torch.ones(1 << 20, device=device))
        assert buffer.is_pinned()
        addresses.add(buffer.data_ptr())
    assert len(addresses) <= 3
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(100_000_000)
        copies = [_transfer.to_device(torch.full((1 << 20,), float(i)), device) for i in range(10)]
        assert [copy.unique().tolist() for copy in copies] == [[i] for i in range(10)]
