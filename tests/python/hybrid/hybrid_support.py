"""Random weights in every format. GGUF's types have their own names, in capitals."""

import pytest
import torch
from gguf_blocks import decoded_types, random_rows

from kt_kernel.checkpoint.gguf._types import packed_format, store_rows
from kt_kernel.ops._formats import FORMATS, SCALE_DTYPES, WeightFormat

EVERY_FORMAT = {
    **FORMATS,
    **{kind: packed_format(kind) for kind in decoded_types()},
    "fp8_rows": WeightFormat("fp8", "bfloat16", 1, 0),
    "fp8_small_blocks": WeightFormat("fp8", "float32", 32, 32),
    "int8_blocks": WeightFormat("int8", "float32", 128, 128),
    "int4_zero_points": WeightFormat("int4", "float32", 1, 24, zero_points=True),
    "int4_rows": WeightFormat("int4", "float32", 1, 0),
    "int4_reordered": WeightFormat("int4", "float16", 1, 32, zero_points=True, reordered=True),
    "int8_reordered": WeightFormat("int8", "float16", 1, 128, reordered=True),
}
QUICK_FORMATS = ("bf16", "int4", "Q4_K")


def slow_unless(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def _store(packed, name, expert, projection, seed):
    (outputs, inputs), form = packed.shape_of(projection), EVERY_FORMAT[name]
    generator = torch.Generator().manual_seed(seed)
    if name.isupper():
        store_rows(packed, expert, projection, name, random_rows(name, outputs, inputs, inputs**-0.5, seed))
    elif form.reordered:
        codes = torch.randint(256, (outputs, inputs * form.bits // 8), generator=generator).byte()
        shape, groups = form.groups(outputs, inputs), torch.randperm(inputs, generator=generator) // form.group_columns
        scales = torch.rand(shape, generator=generator) * 4 * inputs**-0.5 / 2**form.bits
        zero_points = torch.randint(16, shape, generator=generator).byte() if form.zero_points else None
        scales = scales.to(SCALE_DTYPES[form.scale_type])
        packed.store_codes(expert, projection, codes, scales, zero_points, column_groups=groups)
    else:
        packed.store(expert, projection, torch.randn(outputs, inputs, generator=generator) * inputs**-0.5)
    if getattr(packed, "has_bias", False):
        packed.store_bias(expert, projection, torch.randn(outputs, generator=generator))


def filled(packed, name):
    for expert in range(getattr(packed, "num_experts", 1)):
        for number, projection in enumerate(getattr(packed, "projections", ["linear"])):
            _store(packed, name, expert, projection, 3 * expert + number)
    return packed
