#include "kernels/vector/int16.h"

#include "kernels/tables.h"

namespace kt {
namespace {

using Sum = vector::Words<8>;

// Twelve sums, two pairs of weights, a broadcast and a product fill the sixteen registers.
struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;

  KT_INLINE static void dot(int number, Sum& sum, Sum a, Sum b) { vector::multiply_then_add_int16(number, sum, a, b); }
};

// Alder Lake and later.
struct AvxVnni : Avx2 {
  KT_INLINE static void dot(int number, Sum& sum, Sum a, Sum b) { vector::dot_add_int16(number, sum, a, b); }
};

}  // namespace

constinit const Int16Kernels kAvx2Int16Kernels = vector::make_int16_table<Avx2>();
constinit const Int16Kernels kAvxVnniInt16Kernels = vector::make_int16_table<AvxVnni>();

}  // namespace kt
