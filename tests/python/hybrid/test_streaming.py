"""Experts and linear layers whose packed bytes are sent to a device for each step."""

import copy
import gc
import itertools
import pickle
import sys

import numpy as np
import pytest
import torch
from hybrid_support import EVERY_FORMAT, QUICK_FORMATS, filled, slow_unless
from reference import Case, assert_close, assert_same_bits
from test_hybrid_models import MODEL_ERROR, TOKENS, adapt, hybrid, step
from test_resident_layer import run
from tiny_models import EXPERTS, write_tiny_checkpoint
from torch.utils.checkpoint import checkpoint

import kt_kernel
from kt_kernel.backends import _decoding, _device, _split, _trials, _upload
from kt_kernel.backends._layer import HybridLayer
from kt_kernel.backends._pools import Pools
from kt_kernel.backends._split import Planner, Rates, Split
from kt_kernel.models._residents import splits_of
from kt_kernel.models.dense import _streaming
from kt_kernel.ops._packed import Activation, PackedExperts
from kt_kernel.ops._store import PackedWeights, Placement
from kt_kernel.weights._linear import packed_linear_of
from kt_kernel.weights._tensor import FrozenWeight

STREAMED, MIXED = Split((), (0, 1, 2, 3, 4)), Split((3,), (4, 0))
ACTIVATIONS = {
    one.kind: one
    for one in (
        Activation(),
        Activation("gelu_tanh"),
        Activation("clamped_silu", 9.0),
        Activation("clamped_swish", 9.0, 1.702),
        Activation("relu2"),
        Activation("softcapped", 2.0, own_up_limit=3.0),
    )
}
QUICK_DEVICE = Rates(cpu=(1.0, 0.0), device=(1e-3, 0.0), upload=1e-3)


@pytest.fixture
def mock(device):
    if device.type != "mock":
        pytest.skip("only the mock device keeps a record")
    return sys.modules["mock_device"]


def layer_with(packed, split):
    (layer := HybridLayer(Pools(packed))).use(split)
    return layer


def in_format(name, **options):
    """The case takes the weights as the core decodes them."""
    case = Case(**({"hidden": 256, "intermediate": 256} if name.isupper() else {}), **options)
    sizes, form = (case.experts, case.hidden, case.intermediate), EVERY_FORMAT[name]
    packed = PackedExperts(*sizes, activation=case.activation, placement=Placement(1, 2), weight_format=form)
    filled(packed, name)
    case.weights = {one: torch.stack([packed.unpack(e, one) for e in range(case.experts)]) for one in case.weights}
    return case, packed


def chain(case, layers, device, around=lambda f, *a: f(*a)):
    def all_layers(x, *rest):
        for layer in layers:
            x = x + around(layer, x, *rest)
        return x

    return run(case, all_layers, device)


@pytest.mark.parametrize("name", slow_unless(EVERY_FORMAT, QUICK_FORMATS))
def test_every_format_gives_float64s_results_when_streamed(name, device):
    case, packed = in_format(name)
    assert_close(run(case, layer_with(packed, STREAMED), device), case.oracle())


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format_has_every_activation_in_a_mixed_split(name, device):
    for activation in ACTIVATIONS.values():
        case, packed = in_format(name, activation=activation)
        assert_close(run(case, layer_with(packed, MIXED), device), case.oracle())


def assert_dropout_and_checkpointing_give_float64s_results(case, packed, split, rule, device):
    """With an expert for each row, the CPU kernels' gradients of A show the masks, which depend on no expert."""
    probe = Case(experts=74, hidden=case.hidden, intermediate=case.intermediate)
    probe.ids = torch.arange(74).view(37, 2)
    shown = run(probe, HybridLayer(Pools(probe.pack(threads=1))), torch.device("cpu"), dropout=0.25)
    masks = {name: shown[f"grad_{name}_lora_a"].ne(0).any(1).view(37, 2, -1) / 0.75 for name in case.weights}
    layer = layer_with(packed, split)
    found = run(case, layer, device, rule, 0.25, around=lambda *call: checkpoint(*call, use_reentrant=False))
    assert_close(found, case.oracle(rule, masks))


@pytest.mark.parametrize("rule", slow_unless(["exact", "skip", "contract"], ["skip"]))
@pytest.mark.parametrize("split", [MIXED, pytest.param(STREAMED, marks=pytest.mark.slow)])
def test_dropout_and_checkpointing_give_float64s_results_under_every_rule(split, rule, device):
    case = Case()
    assert_dropout_and_checkpointing_give_float64s_results(case, case.pack(threads=1), split, rule, device)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "activation"), list(zip(EVERY_FORMAT, itertools.cycle(ACTIVATIONS))))
def test_every_format_and_activation_has_dropout_checkpointing_and_skip_lora(name, activation, device):
    case, packed = in_format(name, activation=ACTIVATIONS[activation])
    for split, rule in ((STREAMED, "exact"), (MIXED, "skip")):
        assert_dropout_and_checkpointing_give_float64s_results(case, packed, split, rule, device)


def test_layers_that_share_the_slots_have_the_bits_of_resident_ones(device, monkeypatch):
    """Each expert takes a pinned buffer of its own. The mock does every copy late, and checks what it overwrites."""
    monkeypatch.setattr(_upload, "_STAGING_BYTES", 1)
    cases = [Case(seed=seed, hidden=24, intermediate=40 + 64 * (seed == 2), tokens=9) for seed in range(4)]
    for case in cases:
        case.lora = {}
    layers = [case.pack(threads=1) for case in cases]
    expected = chain(cases[0], [layer_with(packed, Split(range(5))) for packed in layers], device)
    streamed = [layer_with(packed, STREAMED) for packed in layers]
    for around in (lambda f, *a: f(*a), lambda *call: checkpoint(*call, use_reentrant=False)):
        assert_same_bits(chain(cases[0], streamed, device, around), expected)


def test_an_upload_is_issued_before_the_layer_before_it_ends(device, monkeypatch):
    case, events = Case(hidden=24, intermediate=40, tokens=9), []
    layers = [layer_with(case.pack(threads=1), STREAMED) for _ in range(4)]
    numbers = {int(layer.pools.packed.handle): number for number, layer in enumerate(layers)}
    chain(case, layers, device)  # This shows the order. It leaves layers 0 and 1 in the slots.
    read, decode = PackedWeights.read_packed, _device.decode

    def reading(packed, *arguments):
        events.append(f"send {numbers[int(packed.handle)]}")
        read(packed, *arguments)

    def decoding(packed, data, projection):
        if projection == "down":
            layers[0].uploads[0].uploader.thread.submit(int).result()  # What was issued has then been read.
            events.append(f"end {numbers[int(packed.handle)]}")
        return decode(packed, data, projection)

    monkeypatch.setattr(PackedWeights, "read_packed", reading)
    monkeypatch.setattr(_device, "decode", decoding)
    chain(case, layers, device)
    forward, backward = "end 0, send 2, end 1, send 3, end 2, end 3", "end 3, send 1, end 2, send 0, end 1, end 0"
    assert ", ".join(events) == f"{forward}, {backward}"


def test_only_packed_bytes_activations_and_adapters_cross(device, mock):
    case, packed = in_format("int4")
    run(case, layer_with(packed, MIXED), device)  # The first use also checks the device.
    mock.log.clear()
    run(case, layer_with(packed, MIXED), device)
    weights = [(way, shape.numel(), aside) for way, shape, dtype, aside in mock.log if dtype == torch.uint8]
    assert weights == [("up", count * packed.expert_bytes, True) for count in (1, 2)]
    allowed = {case.x.shape, case.ids.shape, *((3, *factor.shape[1:]) for factor in case.lora.values())}
    others = {shape for _, shape, dtype, _ in mock.log if dtype != torch.uint8} - allowed
    assert all(len(shape) == 1 and shape[0] <= 2 * case.ids.numel() for shape in others)  # The plan of the routing.


def test_the_devices_memory_stays_within_its_budget_for_a_model_ten_times_as_large(device, mock, monkeypatch):
    case = Case(experts=64, hidden=128, intermediate=128, tokens=4, rank=1)
    packed, planner = case.pack(threads=1), Planner(5)
    run(case, layer_with(packed, Split((0,))), device)  # The first use also checks the device.
    gc.collect()
    layers, budget = [HybridLayer(Pools(packed)) for _ in range(5)], 5 * packed.nbytes // 10
    for layer in layers:
        layer.planner = planner
    monkeypatch.setattr(_device, "_GROUP_WEIGHTS", 2 * 3 * 128 * 128)
    monkeypatch.setattr(_split, "measure", lambda *_: QUICK_DEVICE)
    for layer in layers:  # As if every expert had had rows.
        monkeypatch.setattr(mock.memory, "capacity", mock.memory.held + 2 * budget)
        layer.use(planner.split(packed, range(64), np.ones(64), device))
    case.ids %= 12
    before = mock.memory.peak = mock.memory.held
    for _ in range(2):
        chain(case, layers, device)
    assert 0.75 * budget < mock.memory.peak - before <= budget


@pytest.mark.parametrize(
    ("rates", "room", "expected"),
    [
        (QUICK_DEVICE, 100, (0, 8)),
        (Rates((1e-3, 0), (1, 0), 1e-3), 100, (0, 0)),  # a slow device
        (Rates((1, 0), (1, 0), 1e-3), 100, (0, 2)),  # an equal one, which gets half of the rows
        (Rates((1, 0), (1e-3, 0), 10), 16, (0, 3)),  # slow uploads, for which most experts have too few rows
        (Rates((1, 0), (1e-3, 0), 1e3), 16 + 3 * 4, (3, 0)),  # slower ones, and room for some to stay
        (QUICK_DEVICE, 6, (0, 3)),  # small slots
        (QUICK_DEVICE, 1, (0, 0)),
    ],
)
def test_auto_gives_the_device_the_busiest_experts_as_far_as_rates_and_memory_allow(rates, room, expected, monkeypatch):
    packed, busiest = PackedExperts(8, 64, 64, placement=Placement(1)), [7, 2, 5, 0, 1, 3, 4, 6]
    monkeypatch.setattr(_split, "measure", lambda *_: rates)
    monkeypatch.setattr(_split, "_WORKSPACE", 0)
    monkeypatch.setattr(_split, "free_memory", lambda _: 2 * room * packed.expert_bytes)
    split = Planner(4).split(packed, busiest, np.array([30, 25, 20, 10, 8, 6, 4, 2]), torch.device("cpu"))
    assert (len(split.resident), len(split.streamed)) == expected
    assert [*split.resident, *split.streamed] == busiest[: sum(expected)]


def test_a_small_call_leaves_the_streamed_experts_on_the_cpu(device):
    case = Case()
    packed, rows = case.pack(threads=1), case.ids.numel()
    on_cpu = run(case, layer_with(packed, Split()), device)
    assert_same_bits(run(case, layer_with(packed, STREAMED._replace(least_rows=rows + 1)), device), on_cpu)
    assert not run(case, layer_with(packed, STREAMED._replace(least_rows=rows)), device)["output"].equal(
        on_cpu["output"]
    )


def test_auto_measures_within_a_checkpointed_forward_and_leaves_the_generator_alone(device):
    expected, model = step(hybrid("cpu", 0), "cpu"), hybrid(device, "auto").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    state = torch.get_rng_state()
    assert_close(step(model, device), expected, MODEL_ERROR)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_with_streamed_experts_can_be_chosen_again_copied_and_merged(device, monkeypatch):
    monkeypatch.setattr(_split, "measure", lambda *_: QUICK_DEVICE)
    expected, model = step(hybrid("cpu", 0), "cpu"), hybrid(device, "auto")
    assert_close(step(model, device), expected, MODEL_ERROR)
    ((name, chosen),) = kt_kernel.choose_gpu_experts(model).items()
    assert len(chosen) > EXPERTS // 2
    assert list(splits_of(model)[name]["streamed"]) == chosen
    layer = model.get_submodule(name).get_base_layer().layer
    assert pickle.loads(pickle.dumps(layer)).split == copy.deepcopy(layer).split == layer.split
    merged = model.merge_and_unload()(input_ids=TOKENS.to(device)).logits
    assert_close({"logits": merged.cpu()}, expected, MODEL_ERROR)


@pytest.mark.parametrize(
    ("owner", "name", "damage", "message"),
    [
        (_decoding, "_codes", lambda codes: codes.flip(-1), "decodes int4 .* wrongly"),
        (_device, "_product", lambda product: 1.05 * product, "differs from the CPU kernels"),
    ],
)
def test_a_device_that_disagrees_with_the_cpu_is_refused_at_first_use(
    owner, name, damage, message, device, monkeypatch
):
    (case, packed), sound = in_format("int4"), getattr(owner, name)
    monkeypatch.setattr(_trials, "_checked", set())
    monkeypatch.setattr(owner, name, lambda *arguments: damage(sound(*arguments)))
    with pytest.raises(RuntimeError, match=message):
        run(case, layer_with(packed, MIXED), device)


def test_dense_layers_that_do_not_fit_are_streamed_with_the_same_bits_from_the_packed_cache(
    device, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = write_tiny_checkpoint(tmp_path / "model", dtype=torch.bfloat16, attention_bias=True, **sizes)
    options = {"gpu_experts": "auto", "device_map": {"": device}, "dense_kernels": False, "packed_cache": tmp_path}
    monkeypatch.setattr(_split, "measure", lambda *_: QUICK_DEVICE)

    def held(model):
        return sum(one.nbytes for one in model.parameters() if not isinstance(one, FrozenWeight))

    whole = kt_kernel.from_pretrained(folder, threads=1, **options)
    room = held(whole) - 50_000
    monkeypatch.setattr(_streaming, "free_memory", lambda _: 2 * room)
    model = kt_kernel.from_pretrained(folder, threads=1, **options)
    if device.type == "cpu":  # which is never too small
        _streaming.move_and_stream(model, device)
    else:
        with pytest.raises(ValueError, match="needs bfloat16"):
            kt_kernel.from_pretrained(folder, dtype=torch.float32, **options)
    assert 50_000 <= held(whole) - held(model) < 70_000
    assert {name.split(".")[2] for name, one in model.named_parameters() if packed_linear_of(one)} == {"0", "1"}
    assert {one.device for one in model.parameters()} == {device}
    assert_same_bits(step(adapt(model), device), step(adapt(whole), device))


def test_another_word_than_auto_is_refused():
    with pytest.raises(ValueError, match="gpu_experts must be a whole number that is not negative, or 'auto'"):
        hybrid("cpu", "all")
