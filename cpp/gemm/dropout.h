// The two parts of a DropMask.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/random.h"

namespace kt {

inline std::uint32_t dropout_threshold(float probability) {
  return static_cast<std::uint32_t>(std::ldexp(static_cast<double>(probability), 32));
}

// It depends on the seed and the number alone, so backward and a recomputed forward get the same mask.
inline std::uint32_t dropout_key(std::uint64_t seed, std::uint64_t number) {
  return random_at(mix(seed), number + 1) >> 32;
}

}  // namespace kt
