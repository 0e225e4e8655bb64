#include "kernels/vector/table.h"

#include "kernels/avx2/tier.h"

namespace kt {
namespace {

// Twelve sums, two weights, a broadcast and the widening mask fill the sixteen registers.
struct Avx2 {
  using Operand = float;
  static constexpr int kLanes = 8;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
};

}  // namespace

constinit const Kernels kAvx2Kernels = vector::make_table<Avx2>("avx2");

}  // namespace kt
