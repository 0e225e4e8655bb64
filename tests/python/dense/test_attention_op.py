import pytest
import torch
from dense_support import differentiate, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_same_bits

import kt_kernel
from kt_kernel.ops.dense._attention import Visible, attention, by_token
from kt_kernel.ops.dense._threads import Threads

SCALE = 0.2


def problem(batch, queries, keys, heads, key_heads, width, value_width, has_sinks=False):
    torch.manual_seed(0)
    return {
        "q": normal(batch, queries, heads, width, std=8 / width**0.5).transpose(1, 2),
        "k": normal(batch, key_heads, keys, width),
        "v": normal(batch, keys, key_heads, value_width).transpose(1, 2),
        "sinks": normal(heads, std=2, dtype=torch.float32) if has_sinks else None,
    }


def spans_of(kind, batch, length):
    ends = torch.arange(1, length + 1).expand(batch, -1)
    begins = {
        "causal": 0 * ends,
        "window": (ends - 70).clamp(min=0),
        "packed": (ends - 1) // 101 * 101,
        "left padding": ends.clamp(max=torch.tensor([140, 3][:batch])[:, None]),
    }[kind]
    return torch.stack([begins, ends], -1)


def ours(inputs, visible, threads=1):
    return differentiate(lambda q, k, v, sinks: attention(q, k, v, visible, sinks, SCALE, Threads(threads)), inputs)


def exact(inputs, visible):
    def run(q, k, v, sinks):
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
        keys = torch.arange(k.shape[2])
        seen = (keys >= visible.spans[..., :1]) & (keys < visible.spans[..., 1:])
        seen = seen if visible.present is None else seen & visible.present[:, None]
        seen = seen if visible.selected is None else seen | (visible.selected[..., None] == keys).any(2)
        scores = (SCALE * q @ k.mT).masked_fill(~seen[:, None], -torch.inf)
        sink = torch.tensor(-1e9) if sinks is None else sinks[:, None, None]
        weights = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1).softmax(-1)
        return (weights[..., :-1] @ v).transpose(1, 2)

    return differentiate(run, inputs, dtype=torch.float64)


@pytest.mark.parametrize("kind", ["causal", "window", "packed", "left padding"])
@pytest.mark.parametrize("sizes", [(6, 2, 64, 64, True), (2, 2, 88, 40, False)], ids=["grouped", "unequal widths"])
def test_output_and_gradients_match_float64(tier, kind, sizes):
    inputs, visible = problem(2, 333, 333, *sizes), Visible(spans_of(kind, 2, 333))
    assert_close(ours(inputs, visible), exact(inputs, visible), 0.008)


@settings(max_examples=25)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(8, 200), st.integers(8, 300)),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2), (10, 2)]),
    widths=st.tuples(st.integers(8, 140), st.integers(8, 140)),
    has_holes=st.booleans(),
)
def test_any_sizes_spans_and_holes(sizes, heads, widths, has_holes):
    batch, queries, keys = sizes
    inputs = problem(*sizes, *heads, *widths)
    spans = torch.randint(keys + 1, (batch, queries, 2)).sort().values
    visible = Visible(spans, torch.rand(batch, keys) < 0.7 if has_holes else None)
    assert_close(ours(inputs, visible), exact(inputs, visible), 0.01)


def selected_of(batch, queries, keys, count):
    """Some lists repeat a key, and some name keys that do not exist."""
    return torch.randint(-3, keys + 3, (batch, queries, count), dtype=torch.int32)


@pytest.mark.parametrize("kind", ["alone", "beside a window", "whole blocks"])
def test_selected_keys_match_float64_and_have_the_same_bits_on_any_threads(tier, kind):
    inputs, window = problem(2, 270, 400, 3, 1, 64, 64), spans_of("window", 2, 270)
    visible = {
        "alone": Visible(0 * window, None, selected_of(2, 270, 400, 9)),
        "beside a window": Visible(window, torch.rand(2, 400) < 0.8, selected_of(2, 270, 60, 5) + 340),
        "whole blocks": Visible(window, None, torch.arange(192, 330, dtype=torch.int32).expand(2, 270, -1)),
    }[kind]
    assert_close(found := ours(inputs, visible), exact(inputs, visible), 0.008)
    assert_same_bits(found, ours(inputs, visible, 3))


def test_blocks_in_which_no_key_is_selected_are_skipped():
    visible = Visible(spans_of("window", 1, 1024), None, torch.full((1, 1024, 1), 1100, dtype=torch.int32))
    with kt_kernel.profile() as profile:
        ours(problem(1, 1024, 1200, 4, 1, 32, 32), visible)
    assert profile.flops / (4 * 7 * 2 * 32 * 64 * 64) == 1 + 2 + 14 * 3 + 16


@pytest.mark.parametrize("width", [320, 512])
def test_the_widest_heads_and_scores_that_keep_rising(tier, width):
    inputs, visible = problem(1, 300, 300, 2, 1, width, width), Visible(spans_of("causal", 1, 300))
    inputs["q"][..., 0], inputs["k"][..., 0] = 4, torch.arange(300) // 64 * 8.0
    found, wanted = ours(inputs, visible), exact(inputs, visible)
    found["q"][..., 0] = wanted["q"][..., 0] = 0  # a sum of large terms that cancel
    assert_close(found, wanted, 0.008)


@pytest.mark.parametrize("kind", ["causal", "packed"])
@pytest.mark.parametrize("width", [32, 64], ids=["floats", "integers where they pay"])
def test_bits_do_not_depend_on_the_threads(tier, kind, width):
    inputs, visible = problem(1, 700, 700, 6, 2, width, width), Visible(spans_of(kind, 1, 700))
    for threads in (2, 7):
        assert_same_bits(ours(inputs, visible), ours(inputs, visible, threads))


def test_masked_blocks_are_skipped():
    flops = {}
    for kind in ("causal", "window"):
        with kt_kernel.profile() as profile:
            ours(problem(1, 1024, 1024, 1, 1, 32, 32), Visible(spans_of(kind, 1, 1024)))
        flops[kind] = profile.flops / (7 * 2 * 32 * 64 * 64)
    assert flops == {"causal": 16 * 17 / 2, "window": 1 + 2 + 14 * 3}


def test_the_op_passes_torchs_own_checks():
    *heads, sinks = problem(2, 9, 9, 4, 2, 8, 6, has_sinks=True).values()
    call = *(by_token(t).requires_grad_() for t in heads), spans_of("causal", 2, 9), None, sinks.requires_grad_()
    torch.library.opcheck(torch.ops.kt_moe.attention, (*call, selected_of(2, 9, 9, 2), SCALE, [1, 0]))


def test_a_span_past_the_keys_is_refused():
    with pytest.raises(ValueError, match="a span must lie among the keys"):
        ours(problem(1, 9, 8, 1, 1, 8, 8), Visible(spans_of("causal", 1, 9)))
