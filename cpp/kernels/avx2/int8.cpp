#include "kernels/vector/int8.h"

#include "kernels/avx2/tier.h"

namespace kt {
namespace {

using Sum = vector::Words<8>;

// vpmaddubsw saturates beyond 2 x 128 x 127, so it takes the weights' magnitudes, and the rows take their signs.
struct Avx2 {
  static constexpr bool kVnni = false;
  static constexpr int kLanes = 8;
  static constexpr int kRows = 4;
  static constexpr int kVectors = 2;

  KT_INLINE static void dot(int number, Sum& sum, Sum weights, Sum a) {
    using vector::bits;
    const auto codes = bits<__m256i>(weights);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(bits<__m256i>(a), codes));
    vector::multiply_then_add_int16(number, sum, bits<Sum>(pairs), vector::splat<Sum>(0x10001U));
  }
};

// Alder Lake and later.
struct AvxVnni {
  static constexpr bool kVnni = true;
  static constexpr int kLanes = 8;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;

  KT_INLINE static void dot(int number, Sum& sum, Sum weights, Sum a) { vector::dot_add_int8(number, sum, weights, a); }
};

}  // namespace

constinit const Int8Kernels kAvx2Int8Kernels = vector::make_int8_table<Avx2>();
constinit const Int8Kernels kAvxVnniInt8Kernels = vector::make_int8_table<AvxVnni>();

}  // namespace kt
