#pragma once

#include <cstdint>

#include "base/inline.h"

namespace kt {

// Every size, count and offset.
using Index = std::int64_t;

KT_INLINE constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
KT_INLINE constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }
KT_INLINE constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }

struct Range {
  Index begin = 0;
  Index end = 0;

  KT_INLINE constexpr Index size() const { return end - begin; }

  // One of `parts` pieces whose sizes differ by at most one; the larger come first.
  KT_INLINE constexpr Range part(Index index, Index parts) const {
    const Index base = size() / parts;
    const Index larger = size() % parts;
    const Index first = begin + index * base + lesser(index, larger);
    return {first, first + base + (index < larger ? 1 : 0)};
  }
};

}  // namespace kt
