// For Cascade Lake and later, which have VNNI.
#include "kernels/avx512/tier.h"
#include "kernels/vector/int16_codes.h"
#include "kernels/vector/int8.h"

namespace kt {
namespace {

// A tile is two vectors wide so that its part of the panel takes half of the smallest L1.
struct Avx512Int16 : vector::Shape<16, 12, 2>, vector::Int16Vnni {};
// 24 sums, four vectors of weights and a broadcast. The panel takes 16 KiB of L1.
struct Avx512Int8 : vector::Shape<16, 6, 4>, vector::Int8Vnni {};

}  // namespace

constinit const Int16Kernels kAvx512VnniInt16Kernels = vector::make_int16_table<Avx512Int16>();
constinit const Int8Kernels kAvx512VnniInt8Kernels = vector::make_int8_table<Avx512Int8>();

}  // namespace kt
