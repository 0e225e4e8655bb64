"""Random GGUF blocks. The `gguf` package can decode the K and IQ types, but not quantise to them."""

import gguf
import numpy
import torch

from kt_kernel.benchmark._shapes import Shape
from kt_kernel.checkpoint.gguf._types import packed_format, store_rows
from kt_kernel.ops._packed import PackedExperts

# Where a block has its FP16 numbers. Every other byte may have any value.
_HALVES = {
    "Q6_K": [208], "Q5_K": [0, 2], "Q4_K": [0, 2], "Q3_K": [108], "Q2_K": [80, 82], "Q5_1": [0, 2], "Q4_1": [0, 2],
    "TQ1_0": [52], "TQ2_0": [64],
}  # fmt: skip
_CENTRING = {"Q5_K": 15.5, "Q4_K": 7.5, "Q2_K": 1.5, "Q5_1": -15.3, "Q4_1": -7.3}


def _is_decoded(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(numpy.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), numpy.uint8), kind)
    except NotImplementedError:
        return False
    return True


def decoded_types() -> list[str]:
    """Every quantised type that the installed package can decode."""
    return [kind.name for kind, (weights, _) in gguf.GGML_QUANT_SIZES.items() if weights > 1 and _is_decoded(kind)]


def dequantise(rows: torch.Tensor, kind: str) -> torch.Tensor:
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))


def random_rows(kind: str, outputs: int, inputs: int, size: float, seed: int = 0) -> torch.Tensor:
    """The bytes of an `[outputs, inputs]` tensor whose weights are of about that size, with scales of both signs."""
    weights, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    random = numpy.random.default_rng(seed)
    blocks = random.integers(0, 256, (outputs * inputs // weights, nbytes), numpy.uint8)
    scales = random.uniform(0.5, 1.5, len(blocks)) * random.choice([-1, 1], len(blocks))

    def set_scales(gain: float) -> None:
        if kind == "MXFP4":
            blocks[:, 0] = 127 + numpy.log2(abs(scales) * gain).round()
            return
        if kind == "NVFP4":  # Its four scales are positive, from 2^-9 to 448.
            exponents = 8 * (7 + numpy.log2(abs(scales) * gain))
            blocks[:, :4] = (exponents[:, None] + random.integers(-4, 4, (len(blocks), 4))).clip(1, 126)
            return
        if kind == "IQ1_M":  # Its FP16 number is spread over the high nibbles of four bytes.
            bits = (scales * gain).astype(numpy.float16).view(numpy.uint16)
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | (bits[:, None] >> numpy.arange(0, 16, 4) & 15) << 4
            return
        for at, times in zip(_HALVES.get(kind, [0]), (1, _CENTRING.get(kind, 0)), strict=False):
            blocks[:, at : at + 2] = (scales * gain * times).astype(numpy.float16).view(numpy.uint8).reshape(-1, 2)

    set_scales(1)
    set_scales(size / float(dequantise(torch.from_numpy(blocks[:64]), kind).std()))
    return torch.from_numpy(blocks).view(outputs, -1)


def random_experts(kind: str, shape: Shape, products: str = "auto") -> PackedExperts:
    sizes = shape.experts, shape.hidden, shape.intermediate
    packed = PackedExperts(*sizes, weight_format=packed_format(kind), products=products)
    for projection in packed.projections:
        rows = random_rows(kind, *packed.shape_of(projection), size=0.02)
        for expert in range(shape.experts):
            store_rows(packed, expert, projection, kind, rows)
    return packed
