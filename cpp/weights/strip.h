#pragma once

#include <functional>

#include "kernels/table.h"
#include "runtime/profile.h"

namespace kt {

// Forward multiplies by a matrix's transpose, backward by the matrix: a row of its blocks, or a column.
enum class Direction : std::uint8_t { kForward, kBackward };

// The blocks of one pool's slice that make one panel of a product's columns.
struct Strip {
  CodedBlocks weights;
  Direction direction = Direction::kForward;
  Index first_depth = 0;  // where the first block lies along the whole matrix's reduced dimension
};

struct StripProduct {
  Rows a;  // whole rows: the strip picks its own columns
  Rows c;
  Index rows;
  bool accumulate;
  // All of the expert's. It alone picks the arithmetic, so the bits do not depend on how rows are shared out.
  Index expert_rows;
};

// Multiplies a few blocks at a time while it prefetches the next few. `following` is asked, as late as possible, for
// the strip that this thread will need next; it may return an empty one. `scratch` holds a panel of kMaxDepthStep.
Work multiply_strip(const Kernels& kernels, const Strip& strip, const StripProduct& product, Bf16* scratch,
                    const std::function<Strip()>& following);

}  // namespace kt
