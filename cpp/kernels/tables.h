#pragma once

#include "kernels/table.h"

namespace kt {

// Calling into a table that the CPU lacks is an illegal instruction: go through tiers.h.
extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;

// `vectors`, whose operands must be BF16, with its products moved to tiles.
Kernels with_amx(const Kernels& vectors);
#endif

}  // namespace kt
