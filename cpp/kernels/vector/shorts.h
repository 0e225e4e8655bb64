// The instructions on bytes and 16-bit integers that the vector extension has no operator for. They need AVX2.
#pragma once

#include "kernels/vector/simd.h"

namespace kt::vector {
namespace {

// It is as long as Words<N>.
template <int N>
using Bytes = typename VectorOf<std::uint8_t, 4 * N>::Type;

#ifndef __AVX2__
template <int N>
constexpr bool kHasLookup = false;

template <int N>
Bytes<N> lookup(Bytes<N> table, Bytes<N> index);
#else
template <int N>
constexpr bool kHasLookup = N >= 8;

// Of a 512-bit vector, where AVX2 stands in for AVX-512.
struct Halves {
  __m256i lower, upper;
};

#ifdef __AVX512BW__
#define KT_WIDE(intrinsic) _mm512_##intrinsic(bits<__m512i>(a), bits<__m512i>(b))
#else
#define KT_WIDE(intrinsic)                                                  \
  (Halves{_mm256_##intrinsic(bits<Halves>(a).lower, bits<Halves>(b).lower), \
          _mm256_##intrinsic(bits<Halves>(a).upper, bits<Halves>(b).upper)})
#endif
// NOLINTBEGIN(bugprone-macro-parentheses): `Vector` is a template
#define KT_BINARY(Vector, name, intrinsic)                                            \
  template <int N>                                                                    \
  KT_INLINE Vector<N> name(Vector<N> a, Vector<N> b) {                                \
    if constexpr (N == 8) {                                                           \
      return bits<Vector<N>>(_mm256_##intrinsic(bits<__m256i>(a), bits<__m256i>(b))); \
    } else {                                                                          \
      return bits<Vector<N>>(KT_WIDE(intrinsic));                                     \
    }                                                                                 \
  }
// NOLINTEND(bugprone-macro-parentheses)

// Within each 16 bytes, byte i becomes a[b[i]], or zero if that index is above 127.
KT_BINARY(Bytes, lookup, shuffle_epi8)
// a x b / 2^15, rounded, in each 16 bits.
KT_BINARY(Words, multiply_fractions, mulhrs_epi16)
// In each 16 bits, the two unsigned bytes of a times the two signed ones of b.
KT_BINARY(Words, dot_bytes, maddubs_epi16)
// In each 16 bytes, a's integers and then b's, in half the bits.
KT_BINARY(Words, pack_words, packs_epi32)
KT_BINARY(Words, pack_shorts, packs_epi16)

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
    const auto [lower, upper] = bits<Halves>(values);
    return concatenate(to_words<8>(bits<Floats<8>>(lower)), to_words<8>(bits<Floats<8>>(upper)));
#endif
  }
}

// Negates each byte whose partner in `signs` is negative. Where that is zero, the byte must be too.
template <int N>
KT_INLINE Bytes<N> with_signs(Bytes<N> bytes, Bytes<N> signs) {
  if constexpr (N == 8) return bits<Bytes<N>>(_mm256_sign_epi8(bits<__m256i>(bytes), bits<__m256i>(signs)));
  return signs > 127 ? -bytes : bytes;
}
#endif

}  // namespace
}  // namespace kt::vector
