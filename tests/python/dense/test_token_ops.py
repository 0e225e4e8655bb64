import pytest
import torch
from dense_support import BF16, differentiate, normal
from reference import assert_close

from kt_kernel.ops.dense._threads import Threads
from kt_kernel.ops.dense._tokens import rms_norm, rotate

TOLERANCES = [(BF16, 0.003), (torch.float32, 1e-6)]


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("shape", [(7, 2), (2, 5, 3, 93), (300, 256)])
def test_the_norm_and_its_gradient_match_float64(tier, dtype, tolerance, shape):
    torch.manual_seed(0)
    inputs = {"x": normal(*shape, dtype=dtype), "weight": normal(shape[-1], dtype=dtype)}
    found = differentiate(lambda x, weight: rms_norm(x, weight, 1.0, 0.3, Threads(2)), inputs, ["x"])

    def reference(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + 0.3).rsqrt() * (1 + weight)

    assert_close(found, differentiate(reference, inputs, ["x"], torch.float64), tolerance)


@pytest.mark.parametrize("transposes", [False, True])
def test_a_norm_in_groups_and_both_its_gradients_match_float64(transposes):
    torch.manual_seed(0)
    x = normal(2, 5, 4, 3 * 21, dtype=torch.float32)
    inputs = {"x": x.transpose(1, 2) if transposes else x, "weight": normal(3 * 21, dtype=torch.float32)}
    found = differentiate(lambda x, weight: rms_norm(x, weight, 1.0, 0.3, Threads(2), 3), inputs)

    def reference(x, weight):
        return torch.nn.functional.rms_norm(x.unflatten(-1, (3, 21)), [21], eps=0.3).flatten(-2) * (1 + weight)

    assert_close(found, differentiate(reference, inputs, dtype=torch.float64), 1e-6)


def test_the_last_columns_can_be_rotated_where_they_lie(tier):
    torch.manual_seed(0)
    inputs = {"x": normal(2, 3, 5, 70), "cosines": normal(1, 5, 21), "sines": normal(1, 5, 21)}
    found = differentiate(lambda **t: rotate(**t, interleaved=True, threads=Threads(1), trailing=True), inputs, ["x"])

    def reference(x, cosines, sines):
        product = torch.complex(x[..., 28::2], x[..., 29::2]) * torch.complex(cosines, sines)[:, None]
        return torch.cat([x[..., :28], torch.view_as_real(product).flatten(-2)], -1)

    assert_close(found, differentiate(reference, inputs, ["x"], torch.float64), 0.003)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("angle_batch", "pairs", "width"), [(1, 31, 70), (2, 32, 64)])
def test_the_rotation_and_its_gradient_match_float64(tier, dtype, tolerance, interleaved, angle_batch, pairs, width):
    torch.manual_seed(0)
    angles = {name: normal(angle_batch, 5, pairs, dtype=dtype) for name in ("cosines", "sines")}
    inputs = {"x": normal(2, 3, 5, width, dtype=dtype)} | angles
    found = differentiate(lambda **t: rotate(**t, interleaved=interleaved, threads=Threads(1)), inputs, ["x"])

    def reference(x, cosines, sines):
        turned = x[..., : 2 * pairs]
        parts = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        product = torch.complex(*parts) * torch.complex(cosines, sines)[:, None]
        return torch.cat([product.real, product.imag, x[..., 2 * pairs :]], -1)

    assert_close(found, differentiate(reference, inputs, ["x"], torch.float64), tolerance)


def test_the_ops_pass_torchs_own_checks():
    x = normal(4, 3, 8).requires_grad_()
    torch.library.opcheck(torch.ops.kt_moe.rms_norm, (x, None, normal(8), 0.0, 1e-6, [1, 0]))
    torch.library.opcheck(torch.ops.kt_moe.rotate, (x, normal(2, 3), normal(2, 3), True, False, False, [1, 0]))
