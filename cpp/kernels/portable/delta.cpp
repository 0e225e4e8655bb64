#include "kernels/vector/delta.h"

namespace kt::delta {
namespace {

// Without FMA the products need registers too.
struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kRows = 5;
  static constexpr int kVectors = 2;
};

}  // namespace

constinit const Algebra kPortableAlgebra = vector::make_algebra<Portable>();

}  // namespace kt::delta
