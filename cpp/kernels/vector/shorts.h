// The instructions on bytes and 16-bit integers that the vector extension has no operator for. They need AVX2.
#pragma once

#include "kernels/vector/codes.h"

#ifdef __AVX2__

namespace kt::vector {
namespace {

// NOLINTBEGIN(bugprone-macro-parentheses): `name` is a template
#ifdef __AVX512BW__
#define KT_WIDE(name, intrinsic) bits<Words<N>>(_mm512_##intrinsic(bits<__m512i>(a), bits<__m512i>(b)))
#else
#define KT_WIDE(name, intrinsic)                                               \
  bits<Words<N>>(Halves{name<8>(bits<Halves>(a).lower, bits<Halves>(b).lower), \
                        name<8>(bits<Halves>(a).upper, bits<Halves>(b).upper)})
#endif
#define KT_BINARY(name, intrinsic)                                                   \
  template <int N>                                                                   \
  KT_INLINE Words<N> name(Words<N> a, Words<N> b) {                                  \
    if constexpr (N == 8) {                                                          \
      return bits<Words<N>>(_mm256_##intrinsic(bits<__m256i>(a), bits<__m256i>(b))); \
    } else {                                                                         \
      return KT_WIDE(name, intrinsic);                                               \
    }                                                                                \
  }
// NOLINTEND(bugprone-macro-parentheses)

// a x b / 2^15, rounded, in each 16 bits.
KT_BINARY(multiply_fractions, mulhrs_epi16)
// In each 16 bits, the two unsigned bytes of a times the two signed ones of b.
KT_BINARY(dot_bytes, maddubs_epi16)
// In each 16 bytes, a's integers and then b's, in half the bits.
KT_BINARY(pack_words, packs_epi32)
KT_BINARY(pack_shorts, packs_epi16)

#undef KT_BINARY
#undef KT_WIDE

// The nearest integers.
template <int N>
KT_INLINE Words<N> to_words(Floats<N> values) {
  if constexpr (N == 8) {
    return bits<Words<N>>(_mm256_cvtps_epi32(values));
  } else {
#ifdef __AVX512F__
    return bits<Words<N>>(_mm512_maskz_cvtps_epi32(0xffff, values));
#else
    const auto both = bits<Halves>(values);
    return bits<Words<N>>(Halves{to_words<8>(bits<Floats<8>>(both.lower)), to_words<8>(bits<Floats<8>>(both.upper))});
#endif
  }
}

// Negates each byte whose partner in `signs` is negative. Where that is zero, the byte must be too.
template <int N>
KT_INLINE Bytes<N> with_signs(Bytes<N> bytes, Bytes<N> signs) {
  if constexpr (N == 8) return bits<Bytes<N>>(_mm256_sign_epi8(bits<__m256i>(bytes), bits<__m256i>(signs)));
  return signs > 127 ? -bytes : bytes;
}

}  // namespace
}  // namespace kt::vector

#endif
