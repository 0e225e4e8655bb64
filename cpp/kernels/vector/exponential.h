// The exponential, and the functions built on it. Relative errors are below 1e-5.
#pragma once

#include "kernels/vector/simd.h"

namespace kt::vector {
namespace {

constexpr float kLog2E = 1.44269504F;

// 2^round(t) times a Taylor polynomial, for t from -127, which gives zero, to 127.
template <class V>
KT_INLINE V bounded_power_of_two(V t) {
  constexpr float kRounder = 12582912 + 127;  // 1.5 x 2^23: adding it leaves the biased exponent in the low bits
  const V shifted = t + kRounder;
  const V f = t - (shifted - kRounder);
  const V fraction =
      1 + f * (0.69314718F + f * (0.24022651F + f * (0.05550411F + f * (0.00961813F + f * 0.00133336F))));
  return fraction * bits<V>(bits<Words<kLanesOf<V>>>(shifted) << 23);
}

// For t up to 127. A NaN stays a NaN.
template <class V>
KT_INLINE V power_of_two(V t) {
  constexpr float kLeast = -127;
  return bounded_power_of_two(kLeast > t ? splat<V>(kLeast) : t);
}

template <class V>
KT_INLINE V sigmoid(V x) {
  constexpr float kLargest = 126;
  V t = x * -kLog2E;
  t = t > kLargest ? splat<V>(kLargest) : t;
  t = t < -kLargest ? splat<V>(-kLargest) : t;
  return 1 / (1 + bounded_power_of_two(t));
}

// Near zero the sigmoid's form cancels, and the series takes over.
template <class V>
KT_INLINE V hyperbolic_tangent(V x) {
  const V square = x * x;
  return square < 0.01F ? x * (1 - square * (1.0F / 3)) : 2 * sigmoid(2 * x) - 1;
}

}  // namespace
}  // namespace kt::vector
