// SplitMix64, which gives any number of its sequence without the ones before.
#pragma once

#include <cstdint>

#include "base/inline.h"

namespace kt {

KT_INLINE constexpr std::uint64_t mix(std::uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

KT_INLINE constexpr std::uint64_t random_at(std::uint64_t key, std::uint64_t counter) {
  return mix(key + counter * 0x9e3779b97f4a7c15);
}

// This and the key of each row make a DropMask.
KT_INLINE std::uint32_t dropout_threshold(float probability) {
  return static_cast<std::uint32_t>(static_cast<double>(probability) * 0x1p32);
}

// It depends on the seed and the number alone, so backward and a recomputed forward get the same mask.
KT_INLINE std::uint32_t dropout_key(std::uint64_t seed, std::uint64_t number) {
  return random_at(mix(seed), number + 1) >> 32;
}

}  // namespace kt
