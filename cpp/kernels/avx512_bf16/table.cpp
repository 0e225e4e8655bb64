#include "kernels/vector/table.h"

#include "kernels/avx512_bf16/tier.h"

namespace kt {
namespace {

// Zen 4 and later, and Cooper Lake: 24 sums, four pairs of weights and a broadcast.
struct Avx512Bf16 {
  using Operand = Bf16;
  static constexpr int kLanes = 16;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;

  KT_INLINE static void dot(int number, vector::Floats<16>& sum, vector::Words<16> a, vector::Words<16> b) {
    vector::dot_add(number, sum, a, b);
  }
};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels = vector::make_table<Avx512Bf16>("avx512_bf16");

}  // namespace kt
