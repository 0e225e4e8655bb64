#include "kernels/vector/table.h"

#include "kernels/portable/tier.h"

namespace kt {
namespace {

// The 128-bit vectors of any baseline: 32 registers on Arm, and 16, without FMA, on x86.
struct Portable {
  using Operand = float;
  static constexpr int kLanes = 4;
  static constexpr int kRows = 5;
#ifdef __aarch64__
  static constexpr int kVectors = 4;
#else
  static constexpr int kVectors = 2;
#endif
};

}  // namespace

constinit const Kernels kPortableKernels = vector::make_table<Portable>("portable");

}  // namespace kt
