#pragma once

#include "kernels/table.h"
#include "runtime/runtime.h"

namespace kt {

// The two rates that bound a step, on a runtime's threads.
struct Ceilings {
  double flops;  // a second: the tier's multiply instruction, on registers
  double bytes;  // a second: each pool reading its own memory, far more of it than any cache holds
};

// The best of a few rounds; it takes about a second.
Ceilings measure_ceilings(Runtime& runtime, const Kernels& kernels);

}  // namespace kt
