// For Cascade Lake and later, which have VNNI.
#include "kernels/avx512/tier.h"
#include "kernels/vector/int16_codes.h"
#include "kernels/vector/int8.h"

namespace kt {
namespace {

// A tile as wide as the panel runs a sixth faster than one of 12 x 2 on Ice Lake, even with its panel in L2.
struct Avx512Int16 : vector::Shape<16, 6, 4>, vector::Int16Vnni {};
// 24 sums, four vectors of weights and a broadcast. The panel takes 16 KiB of L1.
struct Avx512Int8 : vector::Shape<16, 6, 4>, vector::Int8Vnni {};

}  // namespace

constinit const Int16Kernels kAvx512VnniInt16Kernels = [] {
  Int16Kernels kernels = vector::make_int16_table<Avx512Int16>();
  kernels.multiply_transposed = vector::multiply_int16_transposed<Avx512Int16>;
  return kernels;
}();
constinit const Int8Kernels kAvx512VnniInt8Kernels = vector::make_int8_table<Avx512Int8>();

}  // namespace kt
