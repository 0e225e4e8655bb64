"""Pickles of packed layout 2 still open."""

import pytest
import torch

from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._packed import PackedExperts, Placement


def filled(pools, name):
    torch.manual_seed(0)
    packed = PackedExperts(2, 1024, 2048, placement=Placement(1, pools), weight_format=FORMATS[name])
    for expert in range(2):
        for projection in packed.projections:
            packed.store(expert, projection, torch.randn(packed.shape_of(projection)))
    return packed


def blocks_without_gaps(matrix):
    """[out block][in block][in / 2][out][2]"""
    return matrix.reshape(len(matrix) // 64, 64, -1, 32, 2).permute(0, 2, 3, 1, 4).flatten().view(torch.uint8)


def assert_same_weights(first, second):
    for expert in range(2):
        for projection in first.projections:
            assert torch.equal(first.unpack(expert, projection), second.unpack(expert, projection))


@pytest.mark.parametrize("pools", [1, 2])
def test_bf16_experts_get_their_gaps(pools):
    packed = filled(pools, "bf16")
    unpickle, (_, settings, segments) = packed.__reduce__()
    for pool in range(pools):
        parts = [
            blocks_without_gaps(packed.unpack(expert, projection).chunk(pools, dim=int(projection == "down"))[pool])
            for expert in range(2)
            for projection in packed.projections
        ]
        assert sum(map(len, parts)) < len(segments[pool])
        segments[pool] = torch.cat(parts)
    assert_same_weights(unpickle(2, settings, segments), packed)


def test_quantised_experts_are_as_they_were():
    packed = filled(2, "int4")
    unpickle, (_, settings, segments) = packed.__reduce__()
    assert_same_weights(unpickle(2, settings, segments), packed)
