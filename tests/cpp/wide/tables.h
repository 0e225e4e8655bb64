// The shapes and operand types of the AVX-512 tiers, on vectors that the compiler splits into AVX2's.
#pragma once

#include "kernels/table.h"

namespace kt::test {

extern const Int16Kernels kWideInt16Kernels;
extern const Int16Kernels kWideZen4Kernels;
extern const Int8Kernels kWideInt8Kernels;
extern const Kernels kWideKernels;
extern const Kernels kWideBf16Kernels;

}  // namespace kt::test
