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

  // One of `parts` nearly equal stretches of the depth.
  Strip part(Index index, Index parts) const;
};

// A left side that is too large for L2 would be fetched again for each panel. So where the sums of many panels can
// wait in memory, their strips are cut into this many parts, and all panels take one part before the next.
Index depth_parts(const Kernels& kernels, Index rows, Index depth);

struct StripProduct {
  Rows a;  // whole rows: the strip picks its own columns
  Rows c;
  Index rows;
  bool accumulate;
  // All of the expert's. It alone picks the arithmetic, so the bits do not depend on how rows are shared out.
  Index expert_rows;
};

// One thread's stream of weights. It multiplies a few blocks at a time while it prefetches, and on some tiers turns,
// the next few, also from one strip into the next.
class StripStream {
 public:
  using Scratch = Bf16[2][kMaxDepthStep * kPanel];

  StripStream(const Kernels& kernels, Scratch& scratch) : kernels_(kernels), scratch_(scratch) {}

  // `following` is asked, as late as possible, for the strip that this thread will need next; it may return an empty
  // one. The weights must not change during the stream's life.
  Work multiply(const Strip& strip, const StripProduct& product, const std::function<Strip()>& following);

 private:
  class Steps;
  enum class Method : std::uint8_t { kByPanel, kInRegisters, kWidening };

  void multiply_plainly(Steps steps, Method method);
  void multiply_turning(Steps steps);

  const Kernels& kernels_;
  Scratch& scratch_;
  Blocks turned_;  // what `scratch_[half_]` holds
  int half_ = 0;
};

}  // namespace kt
