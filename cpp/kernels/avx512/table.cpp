#include "kernels/vector/table.h"

#include "kernels/avx512/tier.h"

namespace kt {
namespace {

// Skylake to Ice Lake: 24 sums, four weights, a broadcast and the widening mask.
struct Avx512 {
  using Operand = float;
  static constexpr int kLanes = 16;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
};

}  // namespace

constinit const Kernels kAvx512Kernels = vector::make_table<Avx512>("avx512");

}  // namespace kt
