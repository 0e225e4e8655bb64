"""Work follows tokens x top-k."""

import pytest
import torch
from reference import Case

import kt_kernel
from kt_kernel import _core

SIZES = {"hidden": 128, "intermediate": 192, "rank": 16}


def profile_of(case, **options):
    packed = case.pack(threads=1, pools=1)
    with kt_kernel.profile() as profile:
        case.run(packed, **options)
    return profile


def test_the_counted_work_is_that_of_the_formula():
    case = Case(experts=4, tokens=64, **SIZES | {"rank": 32})  # which no tier pads
    case.ids = torch.arange(128).view(64, 2) % 4
    profile = profile_of(case)
    weights, adapters = 3 * 128 * 192, 3 * 32 * (128 + 192)
    assert profile.flops == 128 * (4 * weights + 6 * adapters)
    assert profile.weight_bytes == 2 * 4 * weights * 2
    assert "backward.gate_up" in str(profile)


def test_idle_experts_add_no_work():
    few, many = Case(experts=4, **SIZES), Case(experts=200, **SIZES)
    many.ids = few.ids * 50
    first, second = profile_of(few), profile_of(many)
    assert (first.flops, first.weight_bytes) == (second.flops, second.weight_bytes)
    assert first.scratch_bytes == second.scratch_bytes > 0


def test_ten_times_the_tokens_take_at_most_ten_times_the_work_and_memory():
    def figures(repeats):
        case = Case(tokens=8192 * repeats, **SIZES)  # enough that every buffer is large, and so counted
        case.ids = (torch.arange(2 * case.tokens) % 4).view(-1, 2)
        _core.release_recycled_memory()
        live = _core.recycled_memory()["live"]
        profile = profile_of(case)
        return profile.flops, profile.weight_bytes, profile.scratch_bytes + _core.recycled_memory()["peak"] - live

    for small, large in zip(figures(1), figures(10), strict=True):
        assert small < large <= 10 * small


def test_skip_lora_does_none_of_the_adapters_backward_work():
    case = Case(**SIZES)
    full, skip = profile_of(case), profile_of(case, rule="skip")
    assert set(full.stages) - set(skip.stages) == {"backward.adapters", "backward.project"}
    assert skip.stages["backward.gate_up"].flops == case.ids.numel() * 2 * 2 * 128 * 192


def test_only_one_profile_records_at_a_time_and_nothing_is_kept_outside_it():
    case = Case()
    case.run(case.pack())
    with kt_kernel.profile() as profile, pytest.raises(RuntimeError, match="already"), kt_kernel.profile():
        pass
    assert profile.stages == {}
