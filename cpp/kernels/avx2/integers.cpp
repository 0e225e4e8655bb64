#include "kernels/avx2/tier.h"
#include "kernels/vector/int16_codes.h"
#include "kernels/vector/int8.h"

namespace kt {
namespace {

using vector::bits;

// Eight sums, four broadcasts and the four factors of two products fill the sixteen registers.
struct Avx2Int16 : vector::Shape<8, 2, 4> {
  static constexpr bool kOrdersItself = true;

  static constexpr bool takes_sums(int /*number*/) { return true; }

  KT_INLINE static void dot(int number, Sum& sum, Sum a, Sum b) { vector::multiply_then_add_int16(number, sum, a, b); }

  KT_INLINE static Sum plus_products(Sum sum, Sum a, Sum b) {
    return sum + bits<Sum>(_mm256_madd_epi16(bits<__m256i>(a), bits<__m256i>(b)));
  }

  // Adds (a[r][0] + second) . (a[r][1] + first) to column v of each row's sums.
  KT_INLINE static void dot_of_sums(Sum (&sums)[1][kVectors], int v, const Sum (&a)[1][2], Sum first, Sum second) {
    dot(v, sums[0][v], vector::add_shorts<kLanes>(a[0][0], second), vector::add_shorts<kLanes>(a[0][1], first));
  }

  // This order is the fastest on Zen 3.
  KT_INLINE static void dot_of_sums(Sum (&sums)[2][kVectors], int v, const Sum (&a)[2][2], Sum first, Sum second) {
    Sum upper;
    Sum other;
    asm volatile("vpaddw %3, %4, %0\n vpaddw %2, %5, %1\n vpaddw %2, %7, %2\n vpaddw %3, %6, %3"
                 : "=&x"(upper), "=&x"(other), "+&x"(first), "+&x"(second)
                 : "x"(a[0][0]), "x"(a[0][1]), "x"(a[1][0]), "x"(a[1][1]));
    dot(v, sums[0][v], upper, other);
    dot(kVectors + v, sums[1][v], second, first);
  }
};

// vpmaddubsw saturates beyond 2 x 128 x 127, so it takes the weights' magnitudes, and the rows take their signs.
struct Avx2Int8 : vector::Shape<8, 4, 2> {
  static constexpr bool kVnni = false;

  KT_INLINE static void dot(int number, Sum& sum, Sum weights, Sum a) {
    const auto codes = bits<__m256i>(weights);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(bits<__m256i>(a), codes));
    vector::multiply_then_add_int16(number, sum, bits<Sum>(pairs), vector::splat<Sum>(0x10001U));
  }
};

// Alder Lake and later.
struct AvxVnniInt16 : vector::Shape<8, 6, 2>, vector::Int16Vnni {};
struct AvxVnniInt8 : vector::Shape<8, 6, 2>, vector::Int8Vnni {};

}  // namespace

constinit const Int16Kernels kAvx2Int16Kernels = vector::make_int16_table<Avx2Int16>();
constinit const Int16Kernels kAvxVnniInt16Kernels = vector::make_int16_table<AvxVnniInt16>();
constinit const Int8Kernels kAvx2Int8Kernels = vector::make_int8_table<Avx2Int8>();
constinit const Int8Kernels kAvxVnniInt8Kernels = vector::make_int8_table<AvxVnniInt8>();

}  // namespace kt
