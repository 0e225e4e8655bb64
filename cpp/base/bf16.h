#pragma once

#include <cstdint>

#include "base/inline.h"

namespace kt {

// The upper half of a float.
enum class Bf16 : std::uint16_t {};

KT_INLINE float to_float(Bf16 value) { return __builtin_bit_cast(float, static_cast<std::uint32_t>(value) << 16); }

// Rounds to nearest, ties to even. A NaN stays a NaN.
KT_INLINE Bf16 to_bf16(float value) {
  const auto bits = __builtin_bit_cast(std::uint32_t, value);
  const std::uint32_t rounded = __builtin_isnan(value) ? bits | 0x400000 : bits + 0x7fff + ((bits >> 16) & 1);
  return static_cast<Bf16>(rounded >> 16);
}

}  // namespace kt
