// The two parts of a DropMask.
#pragma once

#include <cmath>
#include <cstdint>

namespace kt {

inline std::uint32_t dropout_threshold(float probability) {
  return static_cast<std::uint32_t>(std::ldexp(static_cast<double>(probability), 32));
}

// It depends on the seed and the number alone, so backward and a recomputed forward get the same mask.
inline std::uint32_t dropout_key(std::uint64_t seed, std::uint64_t number) {
  constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15;
  const auto mix = [](std::uint64_t value) {  // SplitMix64's output function
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
  };
  return mix(mix(seed) + (number + 1) * kGolden) >> 32;
}

}  // namespace kt
