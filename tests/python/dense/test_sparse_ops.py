"""The indexer, pooling, the parts of hyper-connections, SwiGLU and the special linear layers, against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from dense_support import differentiate, layer_of, linear_inputs, linear_reference, normal
from reference import assert_close, assert_same_bits

import kt_kernel
from kt_kernel.ops.dense._grouped_linear import grouped_linear
from kt_kernel.ops.dense._indexer import select_keys
from kt_kernel.ops.dense._joined_linear import joined_linear
from kt_kernel.ops.dense._pooling import pool_groups
from kt_kernel.ops.dense._streams import add_streams, deferred_mix, gated_mean, mix_streams, sinkhorn
from kt_kernel.ops.dense._swiglu import swiglu
from kt_kernel.ops.dense._threads import Threads


def indexer_problem(length, keys, heads, width):
    torch.manual_seed(0)
    spans = torch.randint(keys + 1, (2, length, 2)).sort().values
    return normal(2, length, heads, width), normal(2, keys, width), normal(2, length, heads, dtype=torch.float32), spans


@pytest.mark.parametrize("sizes", [(70, 300, 16, 128), (90, 131, 7, 24), (3, 70, 300, 8)], ids=str)
def test_the_indexer_selects_the_best_keys_of_each_span_on_any_threads(tier, sizes):
    queries, keys, weights, spans = problem = indexer_problem(*sizes)
    selected, numbers = select_keys(*problem, 20, Threads(1)), torch.arange(keys.shape[1])
    assert torch.equal(selected, select_keys(*problem, 20, Threads(3)))

    scores = ((queries.double() @ keys.double().mT[:, None]).relu() * weights[..., None]).sum(2)
    inside, chosen = (numbers >= spans[..., :1]) & (numbers < spans[..., 1:]), (selected[..., None] == numbers).any(2)
    assert torch.equal(chosen.sum(-1), inside.sum(-1).clamp(max=20))
    assert torch.equal(chosen.sum(-1), (selected >= 0).sum(-1))
    assert not (chosen & ~inside).any()
    worst = scores.masked_fill(~chosen, torch.inf).amin(-1)
    best_left = scores.masked_fill(chosen | ~inside, -torch.inf).amax(-1)
    assert (best_left - worst).max() < 0.01 * scores.std()


def test_of_equal_scores_the_earlier_keys_win():
    keys = torch.tensor([-1.0, 2, -3, 1, 0, 2, -1, 1]).view(1, 8, 1)
    spans = torch.tensor([[[0, 8], [2, 8], [6, 8], [4, 4]]])
    selected = select_keys(torch.ones(1, 4, 1, 1), keys, torch.ones(1, 4, 1), spans, 5, Threads(1))
    assert selected.tolist() == [[[0, 1, 3, 5, 7], [2, 3, 4, 5, 7], [6, 7, -1, -1, -1], [-1] * 5]]


def test_no_score_is_computed_where_no_key_is_dropped():
    with kt_kernel.profile() as profile:
        select_keys(*indexer_problem(70, 100, 4, 32), 100, Threads(1))
    assert profile.flops == 0


def test_a_span_past_the_indexers_keys_is_refused():
    *tensors, spans = indexer_problem(5, 9, 1, 8)
    with pytest.raises(ValueError, match="a span must lie among the keys"):
        select_keys(*tensors, spans + 10, 2, Threads(1))


def iterate(matrices):
    for step in range(39):
        matrices = matrices / (matrices.sum(-1 if step % 2 else -2, keepdim=True) + 0.01)
    return matrices


def mixing(outputs, inputs):
    tensors = {"weights": normal(2, 41, outputs, inputs), "streams": normal(2, 41, inputs, 555)}
    return tensors, mix_streams, lambda weights, streams: weights @ streams, 0.003


def writing_back(how):
    """A block's output goes into the streams, as in DeepSeek-V4, as in Qwen4, or in a way that reads the product."""
    tensors = {"weights": normal(2, 41, 3, 1), "output": normal(2, 41, 1, 555), "streams": normal(2, 41, 3, 555)}

    def ours(weights, output, streams, threads, mixing=None):
        written = deferred_mix(weights, output, threads, is_flat=how != "mixed")
        if how == "read":
            return written.float() + streams.flatten(2)
        return add_streams(
            written, streams.flatten(2) if mixing is None else deferred_mix(mixing, streams, threads), threads
        )

    def reference(weights, output, streams, mixing=None):
        return (weights * output + streams).flatten(2) if mixing is None else weights * output + mixing @ streams

    return tensors | ({"mixing": normal(2, 41, 3, 3)} if how == "mixed" else {}), ours, reference, 0.003


def pooling(overlaps):
    def reference(values, gates, bias):
        values, gates = (F.pad(one, (0, 0, 0, 1)).unflatten(1, (14, 3)) for one in (values, gates))
        gates = gates + bias
        if overlaps:
            values, gates = (
                torch.cat([F.pad(one[:, :-1, :, :277], (0, 0, 0, 0, 1, 0), value=fill), one[..., 277:]], 2)
                for one, fill in ((values, 0), (gates, -torch.inf))
            )
        return (values * gates.softmax(2)).sum(2)

    tensors = {"values": normal(2, 41, 554), "gates": normal(2, 41, 554, std=3), "bias": normal(3, 554)}
    return tensors, partial(pool_groups, overlaps=overlaps), reference, 0.003


def activating(limit):
    def reference(gate, up):
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    return {name: normal(2, 41, 555, std=3) for name in ("gate", "up")}, partial(swiglu, limit=limit), reference, 0.003


def joining():
    first, second = linear_inputs(82, 200, 70, 3), linear_inputs(82, 200, 4, 2)
    weights = first.pop("weight"), second["weight"]

    def ours(x, bias, a, b, c, d, threads):
        layers = (layer_of(weights[0], bias, a, b), layer_of(weights[1], bias, c, d))
        return joined_linear(x, *(layer._replace(threads=threads.key) for layer in layers))

    def reference(x, bias, a, b, c, d):
        parts = ((weights[0].double(), bias, a, b), (weights[1].double(), bias, c, d))
        return torch.cat([linear_reference(x, *part) for part in parts], -1)

    return first | {"c": second["a"], "d": second["b"]}, ours, reference, 0.006


# Each gives the inputs, our function, the reference and the tolerance.
CASES = {
    "mixing streams": partial(mixing, 4, 4),
    "reading streams": partial(mixing, 1, 3),
    "writing streams": partial(mixing, 5, 1),
    **{f"writing back, {how}": partial(writing_back, how) for how in ("mixed", "added", "read")},
    "pooling": partial(pooling, False),
    "pooling groups that overlap": partial(pooling, True),
    "swiglu": partial(activating, torch.inf),
    "clamped swiglu": partial(activating, 2.3),
    "joined linear": joining,
    "gated mean": lambda: (
        {"streams": normal(2, 41, 3 * 555), "gates": normal(2, 41, 3 * 555, std=3)},
        partial(gated_mean, count=3),
        lambda streams, gates: (gates.sigmoid() * streams).unflatten(-1, (3, 555)).mean(-2),
        0.003,
    ),
    "sinkhorn": lambda: (
        {"matrices": normal(3, 71, 4, 4, std=3, dtype=torch.float32).softmax(-1) + 1e-6},
        partial(sinkhorn, steps=39, epsilon=0.01),
        iterate,
        2e-5,
    ),
    "grouped linear": lambda: (
        {"x": normal(2, 41, 3 * 70), "weight": normal(3, 90, 70)},
        grouped_linear,
        lambda x, weight: torch.einsum("btgi,goi->btgo", x.unflatten(-1, (3, 70)), weight).flatten(-2),
        0.005,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_op_and_its_gradients_match_float64_and_have_the_same_bits_on_any_threads(tier, case):
    torch.manual_seed(0)
    inputs, ours, reference, tolerance = CASES[case]()
    found = differentiate(partial(ours, threads=Threads(1)), inputs)
    assert_close(found, differentiate(reference, inputs, dtype=torch.float64), tolerance)
    assert_same_bits(found, differentiate(partial(ours, threads=Threads(3)), inputs))


@pytest.mark.slow
def test_the_ops_pass_torchs_own_checks():
    ops, streams, one = torch.ops.kt_moe, normal(5, 3, 8).requires_grad_(), [1, 0]
    matrices = torch.rand(5, 3, 3).requires_grad_()
    torch.library.opcheck(ops.mix_streams, (matrices, streams, None, None, one))
    torch.library.opcheck(ops.gated_mean, (streams, normal(5, 3, 8).requires_grad_(), 2, one))
    torch.library.opcheck(ops.mix_streams, (matrices, streams, None, normal(5, 24).requires_grad_(), one))
    torch.library.opcheck(ops.swiglu, (streams, normal(5, 3, 8).requires_grad_(), 1.0, one))
    values, gates = (normal(2, 5, 3, 8).requires_grad_() for _ in range(2))
    torch.library.opcheck(ops.pool_groups, (values, gates, torch.rand(3, 8).requires_grad_(), True, one))
    adapter = (normal(*shape).requires_grad_() for shape in ((2, 8), (7, 2)))
    torch.library.opcheck(
        ops.joined_linear, (normal(5, 8).requires_grad_(), *adapter, normal(4, 8), normal(3, 8), [7, 8], 1.0, one)
    )
    torch.library.opcheck(ops.sinkhorn, (matrices, 3, 0.1, one))
    torch.library.opcheck(ops.grouped_linear, (streams, normal(3, 4, 8).requires_grad_(), one))
    queries, keys, weights, spans = indexer_problem(5, 9, 2, 8)
    torch.library.opcheck(ops.select_keys, (queries.flatten(0, 1), keys, weights.flatten(0, 1), spans, 3, one))
