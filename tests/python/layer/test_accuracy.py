"""The numerical contract, on every tier."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Case, assert_all_close, assert_close, assert_same_bits

from kt_kernel.ops._adapters import Adapters, Lora
from kt_kernel.ops._moe import moe
from kt_kernel.ops._packed import Activation

pytestmark = pytest.mark.usefixtures("tier")


@pytest.mark.parametrize("tokens", [0, 7, 300, 4096])
def test_any_token_count(tokens):
    case = Case(tokens=tokens, hidden=67, intermediate=45, rank=16)
    assert_close(case.run(case.pack()), case.oracle())


@pytest.mark.parametrize("rank", [1, 2, 8, 15, 17, 64, 100, 256, 512])
def test_any_rank(rank):
    cases = [Case(rank=rank, seed=seed) for seed in range(8 if rank < 8 else 1)]
    assert_all_close([(case.run(case.pack()), case.oracle()) for case in cases])


def test_one_token():
    cases = [Case(tokens=1, seed=seed) for seed in range(30)]
    assert_all_close([(case.run(case.pack()), case.oracle()) for case in cases])


@pytest.mark.parametrize("pools", range(1, 9))
def test_any_pool_count_even_when_it_splits_the_panels_unevenly(pools):
    case = Case(experts=3, hidden=70, intermediate=1408, has_bias=True)
    assert_close(case.run(case.pack(pools=pools)), case.oracle())


def test_one_expert_gets_every_slot_and_the_idle_ones_get_exactly_zero():
    case = Case(tokens=600)
    case.ids.fill_(3)
    got = case.run(case.pack(pools=2))
    assert_close(got, case.oracle())
    assert not any(got[f"grad_{name}"][[0, 1, 2, 4]].any() for name in case.lora)


def test_slots_that_are_not_here_contribute_zero():
    case = Case()
    case.ids[::3, 0], case.ids[::2, 1] = -1, case.experts
    got = case.run(case.pack())
    assert_close(got, case.oracle())
    assert not got["output"][::6].any()
    assert not got["grad_routing"][::3, 0].any()


@pytest.mark.parametrize(
    "activation",
    [
        Activation("gelu_tanh"),
        Activation("relu2"),
        Activation("clamped_silu", 0.9, own_up_limit=1.3),
        Activation("clamped_swish", 0.9, 1.702),
        Activation("softcapped", 2, own_up_limit=3),
        Activation("softcapped", 1e5),
    ],
    ids=lambda activation: activation.kind,
)
def test_every_activation_with_biases(activation):
    case = Case(activation=activation, has_bias=True, rank=16)
    if "clamped" in activation.kind:
        # A clamp's gradient jumps, so any rounding would flip the elements that lie on the edge.
        case.lora = {name: tensor for name, tensor in case.lora.items() if name.startswith("down")}
        for name, limit in (("gate", activation.limit), ("up", activation.up_limit)):
            values = torch.einsum("th,tkih->tki", case.x.double(), case.weights[name][case.ids].double())
            on_edge = ((values + case.biases[name][case.ids]).abs() - limit).abs().lt(0.002).any(-1)
            case.routing = case.routing.masked_fill(on_edge, 0)
    assert_close(case.run(case.pack(pools=2)), case.oracle())


@pytest.mark.parametrize("rule", ["skip", "contract"])
def test_the_router_gets_its_true_gradient_under_the_other_rules(rule):
    case = Case()
    got = case.run(case.pack(), rule=rule)
    assert_close(got, case.oracle(rule))
    assert_close({"grad_routing": got["grad_routing"]}, case.oracle())


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("experts", [3, 35])
def test_fp32_adapters_with_one_a_and_the_expert_as_fastest_index(experts, interleaved):
    case = Case(experts=experts, tokens=90)
    packed = case.pack()

    def fused(x, routing, lora):
        halves = [lora["gate_lora_b"], lora["up_lora_b"]]
        b = torch.stack(halves, 2).flatten(1, 2) if interleaved else torch.cat(halves, 1)
        b, down_b = (t.float().permute(1, 2, 0).contiguous().permute(2, 0, 1) for t in (b, lora["down_lora_b"]))
        adapters = Adapters(
            gate_up=Lora(lora["gate_lora_a"].float(), b, case.scale),
            down=Lora(lora["down_lora_a"].float(), down_b, case.scale),
            interleaved=interleaved,
        )
        return moe(packed, x, case.ids, routing, adapters)

    case.lora["up_lora_a"] = case.lora["gate_lora_a"]
    got, want = case.differentiate(fused), case.oracle()
    want["grad_gate_lora_a"] += want["grad_up_lora_a"]
    del got["grad_up_lora_a"]
    assert_close(got, want)


def test_dropout_masks_each_adapters_input_with_one_mask_in_both_directions():
    rate = 0.25
    case = Case(experts=40, tokens=20, rank=8)
    case.ids = torch.arange(40).view(20, 2)  # one row for each expert, so its gradient of A shows the row's mask
    torch.manual_seed(0)
    got = case.run(case.pack(pools=2), dropout=rate)
    kept = {name: got[f"grad_{name}_lora_a"].ne(0).any(1).view(20, 2, -1) for name in case.weights}
    assert all(abs(mask.float().mean() - (1 - rate)) < 0.03 for mask in kept.values())
    assert abs((kept["gate"] & kept["up"]).float().mean() - (1 - rate) ** 2) < 0.03
    assert abs((kept["down"][:, 0] & kept["down"][:, 1]).float().mean() - (1 - rate) ** 2) < 0.03
    assert_close(got, case.oracle(masks={name: mask.double() / (1 - rate) for name, mask in kept.items()}))


@pytest.mark.parametrize("pools", [1, 3])
def test_bits_depend_on_neither_the_run_nor_the_thread_count(pools):
    case = Case(tokens=500, hidden=200, intermediate=330)
    case.ids[::2, 0] = 1
    first = case.run(case.pack(threads=1, pools=pools))
    for threads in (1, 2, 3, 41):
        assert_same_bits(case.run(case.pack(threads=threads, pools=pools)), first)


@settings(max_examples=25)
@given(data=st.data())
def test_random_shapes_routings_adapters_and_placements(data):
    sizes = {"experts": (2, 20), "hidden": (24, 200), "intermediate": (24, 200), "tokens": (30, 120), "rank": (4, 40)}
    sizes = {name: data.draw(st.integers(*bounds), name) for name, bounds in sizes.items()}
    adapted = data.draw(st.sets(st.sampled_from(["gate", "up", "down"])), "adapted")
    order = data.draw(st.permutations(range(3)), "order of the adapters' dimensions in memory")
    rule = data.draw(st.sampled_from(["exact", "skip", "contract"]))
    placement = {"threads": data.draw(st.integers(1, 5)), "pools": data.draw(st.integers(1, 5))}
    pairs = []
    for seed in range(3):
        case = Case(**sizes, top_k=2, seed=seed)
        case.ids = torch.randint(-1, case.experts + 1, case.ids.shape, generator=torch.Generator().manual_seed(seed))
        case.lora = {
            name: tensor.permute(order).contiguous().movedim((0, 1, 2), order)
            for name, tensor in case.lora.items()
            if name.split("_")[0] in adapted
        }
        pairs.append((case.run(case.pack(**placement), rule=rule), case.oracle(rule)))
    assert_all_close(pairs)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_poisoned_token_reaches_only_its_own_rows_and_its_experts_gradients(poison):
    case = Case(experts=8)
    packed = case.pack(pools=2)
    clean = case.run(packed)
    case.x[5, 3] = poison
    got = case.run(packed)
    tokens = torch.arange(case.tokens) != 5
    experts = ~torch.isin(torch.arange(case.experts), case.ids[5])
    assert not got["output"][5].isfinite().all()
    for name in got:
        untouched = experts if "lora" in name else tokens
        assert torch.equal(got[name][untouched], clean[name][untouched]), name


def test_nothing_of_a_long_batch_of_nan_reaches_the_short_one_after_it():
    long, short = Case(tokens=700, rank=32, hidden=128, intermediate=192), Case(tokens=21, rank=5)
    long.x.fill_(torch.nan)
    long.grad_output.fill_(torch.nan)
    short.ids.clamp_(max=2)
    packed = short.pack()
    assert long.run(long.pack())["output"].isnan().all()
    got = short.run(packed)
    assert_close(got, short.oracle())
    assert not got["grad_down_lora_b"][3:].any()


@pytest.mark.parametrize("layout", ["dense", "transposed", "strided"])
def test_packed_weights_unpack_to_the_same_bits(layout):
    case = Case()
    packed = case.pack(pools=2)
    for name, weights in case.weights.items():
        weight = weights[0].float()
        views = {
            "dense": weight,
            "transposed": weight.T.contiguous().T,
            "strided": weight.repeat_interleave(2, 1)[:, ::2],
        }
        packed.store(4, name, views[layout])
        assert torch.equal(packed.unpack(4, name), weights[0])
