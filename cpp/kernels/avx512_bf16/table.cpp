#include "kernels/vector/table.h"

#include "kernels/tables.h"

namespace kt {
namespace {

// Zen 4 and later, and Cooper Lake: 24 sums, four pairs of weights and a broadcast.
struct Avx512Bf16 {
  using Operand = Bf16;
  static constexpr int kLanes = 16;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;

  // In assembly, because GCC 12 surrounds the intrinsic with register moves.
  KT_INLINE static vector::Floats<16> dot(vector::Floats<16> sum, vector::Words<16> a, vector::Words<16> b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels = vector::make_table<Avx512Bf16>("avx512_bf16");

}  // namespace kt
