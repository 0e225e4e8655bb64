#pragma once

#include <cstddef>
#include <utility>

#include "base/range.h"

namespace kt {

inline constexpr Index kCacheLine = 64;

// The stride for rows of this size. An odd number of cache lines puts them into different cache sets.
KT_INLINE Index odd_lines(Index bytes) { return (ceil_div(bytes, kCacheLine) | 1) * kCacheLine; }

// Zeroed anonymous memory, on huge pages where the system grants them. A page costs nothing until it is touched.
class Pages {
 public:
  Pages() = default;
  explicit Pages(Index bytes);
  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Pages();

  std::byte* data() const { return data_; }
  Index bytes() const { return bytes_; }

 private:
  std::byte* data_ = nullptr;
  Index bytes_ = 0;
};

}  // namespace kt
