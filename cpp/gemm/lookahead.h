// Fetching the next part of B while the present one is multiplied.
#pragma once

#include "quant/matrix.h"

namespace kt {

// Some of B's panels, over some of its depth. Without a matrix it is empty.
struct Region {
  const Matrix* b = nullptr;
  Direction direction = Direction::kForward;
  Range panels{};
  Range depth{};

  bool is_packed() const { return b != nullptr && !b->is_plain(); }
  // Of the first panel of a packed matrix. Any other region has none.
  CodedBlocks blocks() const {
    return b != nullptr && !b->is_plain() ? b->blocks(direction, panels.begin, depth) : CodedBlocks();
  }
};

void enqueue(LineQueue& queue, const Submatrix& part);

// Gives the kernels what they can fetch in `runs` runs, and queues the rest.
Prefetcher prefetch_plain(LineQueue& queue, const Submatrix& part, Index runs, Index streams);

// Scales are at most an eighth of the codes, so they are fetched at once.
void prefetch_scales(const CodedBlocks& coded);

}  // namespace kt
