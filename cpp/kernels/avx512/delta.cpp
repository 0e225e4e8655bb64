#include "kernels/vector/delta.h"

namespace kt::delta {
namespace {

// The tiers with BF16 products use this too: the state is FP32.
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;
};

}  // namespace

constinit const Algebra kAvx512Algebra = vector::make_algebra<Avx512>();

}  // namespace kt::delta
