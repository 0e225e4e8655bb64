#include "kernels/vector/delta.h"

namespace kt::delta {
namespace {

// Twelve sums, two vectors of the right side and a broadcast.
struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
};

}  // namespace

constinit const Algebra kAvx2Algebra = vector::make_algebra<Avx2>();

}  // namespace kt::delta
