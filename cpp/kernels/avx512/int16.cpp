#include "kernels/avx512/tier.h"
#include "kernels/vector/int16_codes.h"

namespace kt {
namespace {

// Cascade Lake and later. A tile is two vectors wide so that its part of the panel takes half of the smallest L1.
struct Avx512Vnni {
  using Sum = vector::Words<16>;
  static constexpr int kLanes = 16;
  static constexpr int kRows = 12;
  static constexpr int kVectors = 2;

  KT_INLINE static void dot(int number, Sum& sum, Sum a, Sum b) { vector::dot_add_int16(number, sum, a, b); }
};

}  // namespace

constinit const Int16Kernels kAvx512VnniInt16Kernels = vector::make_int16_table<Avx512Vnni>();

}  // namespace kt
