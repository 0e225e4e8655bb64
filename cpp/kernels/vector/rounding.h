// Decoded weights, rounded to BF16 and made ready for a panel.
#pragma once

#include "kernels/vector/groups.h"

namespace kt::vector {
namespace {

// values x scale in BF16's precision, ties to even, if the product is exact in FP32 and the scale has at most eight
// bits. The product by 65535 has no room for a float's lower 16 bits, and the fused subtraction recovers the rest
// exactly.
template <int N>
KT_INLINE Floats<N> rounded_product(Floats<N> values, const Scale<N>& scale) {
  Floats<N> result = values * scale.rounding[0];
#ifdef __x86_64__  // Only x86 tiers call this, but Clang checks the constraints of any template.
  asm("vfmsub231ps %2, %1, %0" : "+v"(result) : "v"(values), "v"(scale.rounding[1]));
#endif
  return result;
}

// The lower halves are left undefined, unless it rounds by multiplying.
template <int N>
KT_INLINE Words<N> round_upper_halves(Floats<N> values) {
  if constexpr (kRoundsByMultiplying<N>) {
    Scale<N> one{};
    for (int i = 0; i < 2; ++i) one.rounding[i] += kRounding[i];
    return bits<Words<N>>(rounded_product<N>(values, one));
  } else {
    const auto word = bits<Words<N>>(values);
    return word + 0x7fff + (word >> 16 & 1);
  }
}

template <int N>
KT_INLINE Floats<N> rounded(Floats<N> values) {
  return bits<Floats<N>>(round_upper_halves<N>(values) & (kRoundsByMultiplying<N> ? ~0U : 0xffff0000));
}

template <int N>
constexpr int odd_from_second(int lane) {
  return lane + (lane & 1) * 2 * N;
}

// What `put` takes for a panel of T. `Exact` values are BF16 numbers already.
template <int N, class T, bool Exact>
KT_INLINE auto to_panel(Floats<N> even, Floats<N> odd) {
  if constexpr (std::is_same_v<T, float>) {
    if constexpr (Exact) return Pair<N>{even, odd};
    return Pair<N>{rounded<N>(even), rounded<N>(odd)};
  } else {
#ifdef __AVX512BF16__
    if constexpr (N == 16 && !Exact) return convert_to_pairs(even, odd);
#endif
    const Words<N> low = (Exact ? bits<Words<N>>(even) : round_upper_halves<N>(even)) >> 16;
    const Words<N> high = Exact ? bits<Words<N>>(odd) : round_upper_halves<N>(odd);
    if constexpr (kHasLookup<N>) {
      return bits<Words<N>>(shuffle<odd_from_second<N>>(bits<Shorts<2 * N>>(low), bits<Shorts<2 * N>>(high)));
    } else {
      return low | (high & 0xffff0000);
    }
  }
}

}  // namespace
}  // namespace kt::vector
