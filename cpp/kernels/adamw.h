// One fused pass of AdamW over weights, gradients and 8-bit moments. See docs/training.md for the method.
#pragma once

#include <cstdint>

#include "base/view.h"

namespace kt {

// Elements that share the exponents of their moments.
inline constexpr Index kMomentBlock = 256;

// With m and v updated:  weight = weight * decay - rate * m / (sqrt(v) * root_correction + epsilon).
struct AdamWFactors {
  float beta1;
  float beta2;
  float rest1;  // 1 - beta1, from a double
  float rest2;
  float decay;
  float rate;
  float root_correction;
  float epsilon;
  std::uint64_t key;  // with a block's number, it decides the rounding
};

// Adjacent elements, from the start of a block on.
//
// Each moment is a small float whose exponent counts from its block's, so that the largest lies in the top binade.
// All-zero bytes are zero moments.
//
//   bits 0-7 of a code   sqrt(v): 4 of mantissa, 4 of exponent. Smaller values become the smallest.
//   bits 8-15            m: the sign, 3 of mantissa, 4 of exponent. Smaller values become zero.
struct AdamWRun {
  void* weights;
  const void* gradients;
  DType type;  // of both
  std::uint16_t* codes;
  std::uint8_t* exponents;  // for each block, sqrt(v)'s and then m's
  Index count;
  Index first_block;
};

using AdamWKernel = void (*)(const AdamWFactors& factors, const AdamWRun& run);

}  // namespace kt
