"""Packed bytes that PyTorch decodes on a device, against the core's `unpack`."""

import pytest
import torch
from hybrid_support import EVERY_FORMAT, QUICK_FORMATS, filled, slow_unless

from kt_kernel.backends._decoding import decode
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import PackedLinear, Placement


def assert_decodes(packed, experts, projections, device):
    packed.read_packed(experts, data := torch.empty(len(experts), packed.expert_bytes, dtype=torch.uint8))
    for projection in projections:
        matrices, biases = decode(packed, data.to(device), projection)
        assert torch.equal(matrices.cpu(), torch.stack([packed.unpack(expert, projection) for expert in experts]))
        if getattr(packed, "has_bias", False):
            assert torch.equal(biases.cpu()[:, 0], torch.stack([packed.unpack_bias(e, projection) for e in experts]))


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format_decodes_to_the_cores_values(name, device):
    """Three pools cut groups and the spans of factors. Sizes are off the blocks' wherever the format allows."""
    sizes = (256, 512) if name.isupper() else (200, 328)
    packed = PackedExperts(2, *sizes, placement=Placement(1, 3), weight_format=EVERY_FORMAT[name], has_bias=True)
    assert_decodes(filled(packed, name), [1, 0], ("up", "down"), device)


@pytest.mark.parametrize("name", slow_unless(EVERY_FORMAT, QUICK_FORMATS))
def test_a_linear_layer_decodes_too(name, device):
    """BF16 rows of 1,024 weights are followed by a gap."""
    packed = PackedLinear(70, 1024, placement=Placement(1), weight_format=EVERY_FORMAT[name])
    assert_decodes(filled(packed, name), [0], ["linear"], device)
