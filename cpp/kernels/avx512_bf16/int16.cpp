#include "kernels/avx512_bf16/tier.h"
#include "kernels/vector/int16_codes.h"

namespace kt {
namespace {

// Two of Zen 4's four vector pipes multiply, and all four add. With two sums of every three by Winograd's inner product
// none is ever idle, and a tile runs at one and a half times the peak of either `vpdpwssd` or `vdpbf16ps`.
struct Zen4 : vector::Shape<16, 6, 2>, vector::Int16Vnni {
  static constexpr bool takes_sums(int number) { return number % 3 != 2; }

  KT_INLINE static Sum plus_products(Sum sum, Sum a, Sum b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

// BF16 products hide their packing and decoding on the idle pipes, so integers need many more rows to pay than on
// other CPUs.
Index least_rows(const Format& format) {
  if (format.code == Code::kBf16) return 36;
  if (!feeds_int16(format)) return 80;
  if (format.has_offsets()) return 1;
  const bool is_short = format.scale_type == ScaleType::kBf16 && !format.zero_points;
  const bool goes_through_floats = format.code == Code::kInt8 || (format.code == Code::kInt4 && !is_short);
  return goes_through_floats ? 80 : 36;
}

}  // namespace

constinit const Int16Kernels kZen4Int16Kernels = [] {
  Int16Kernels kernels = vector::make_int16_table<Zen4>();
  kernels.least_rows = least_rows;
  kernels.least_panels = 4;
  kernels.multiply_transposed = vector::multiply_int16_transposed<Zen4>;
  return kernels;
}();

}  // namespace kt
