#include "kernels/vector/int8.h"

#include "kernels/avx512/tier.h"

namespace kt {
namespace {

// Cascade Lake, Zen 4 and later: 24 sums, four vectors of weights and a broadcast. The panel takes 16 KiB of L1.
struct Avx512Vnni {
  using Sum = vector::Words<16>;
  static constexpr bool kVnni = true;
  static constexpr int kLanes = 16;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 4;

  KT_INLINE static void dot(int number, Sum& sum, Sum weights, Sum a) { vector::dot_add_int8(number, sum, weights, a); }
};

}  // namespace

constinit const Int8Kernels kAvx512VnniInt8Kernels = vector::make_int8_table<Avx512Vnni>();

}  // namespace kt
