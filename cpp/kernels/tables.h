#pragma once

#include "kernels/table.h"

namespace kt {

// Calling into a table that the CPU lacks is an illegal instruction: go through tiers.h.
extern const Kernels kPortableKernels;
extern const DenseKernels kPortableDenseKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;
extern const DenseKernels kAvx2DenseKernels;
extern const DenseKernels kAvx512DenseKernels;
extern const DenseKernels kAvx512Bf16DenseKernels;

// For `Kernels::int16`, which the tables above leave null.
extern const Int16Kernels kAvx2Int16Kernels;
extern const Int16Kernels kAvxVnniInt16Kernels;
extern const Int16Kernels kAvx512VnniInt16Kernels;
extern const Int16Kernels kZen4Int16Kernels;

// `vectors`, whose operands must be BF16, with its products moved to tiles.
Kernels with_amx(const Kernels& vectors);
#endif

}  // namespace kt
