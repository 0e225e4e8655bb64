#pragma once

#include "kernels/int8.h"

namespace kt {

extern const Kernels kPortableKernels;
extern const Int8Kernels kPortableInt8Kernels;

inline Kernels portable_tier(const Cpu& cpu) {
  Kernels kernels = kPortableKernels;
  kernels.int8 = &kPortableInt8Kernels;
  kernels.tuning = {.in_place = {{15, step_in_l1(cpu)}},
                    .packed = {{20, step_in_l1(cpu)}, {40, 8 * kPanel}},
                    .resident_bytes = lesser(cpu.l2.bytes, kMostResidentBytes)};
  return kernels;
}

}  // namespace kt
