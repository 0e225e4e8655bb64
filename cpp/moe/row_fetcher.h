#pragma once

#include "base/pages.h"
#include "base/view.h"
#include "kernels/prefetcher.h"

namespace kt {

// Prefetches some rows in the order in which they lie, a burst at a time. A burst of much over 64 lines waits for its
// own first ones, so callers put work between bursts.
class RowFetcher {
 public:
  RowFetcher() = default;

  RowFetcher(Rows rows, Index count, Index columns)
      : rows_(rows), count_(count), row_lines_(ceil_div(columns * size_of(rows.type), kCacheLine)) {
    if (rows.index != nullptr || rows.stride != columns || count == 0) return;
    row_lines_ = ceil_div(count * columns * size_of(rows.type), kCacheLine);
    count_ = 1;
  }

  Index lines() const { return count_ * row_lines_; }

  void fetch(Index lines) {
    while (lines > 0 && row_ < count_) {
      const Index position = rows_.index != nullptr ? rows_.index[row_] : row_;
      const auto* start = static_cast<const std::byte*>(rows_.data) + position * rows_.stride * size_of(rows_.type);
      const Index end = lesser(line_ + lines, row_lines_);
      for (Index line = line_; line < end; ++line) prefetch_to_l2(start + line * kCacheLine);
      lines -= end - line_;
      line_ = end < row_lines_ ? end : 0;
      if (line_ == 0) ++row_;
    }
  }

 private:
  Rows rows_;
  Index count_ = 0;
  Index row_lines_ = 0;
  Index row_ = 0;
  Index line_ = 0;
};

}  // namespace kt
