// A tier's block sizes and ways of prefetching. Each tier sets them in its tier.h, and gemm/ reads them.
//
// A size may follow the CPU's caches only where it cannot change the order of summation, because a virtual machine may
// misreport them, and the cores of one CPU may differ. It shrinks to fit a small cache, and never grows beyond what has
// been timed.
#pragma once

#include "runtime/cpu.h"

namespace kt {

// Up to `most_rows` rows, one call of a kernel takes this much of the depth. Deep steps start and end a tile less
// often. With few rows it matters more that the panel, or the weights that are prefetched, stay in L1.
struct Step {
  Index most_rows = 0;
  Index depth = 0;
};

inline constexpr Index kAnyRows = INT64_MAX;
inline constexpr Index kMostResidentBytes = Index{512} << 10;

struct Tuning {
  // For each method of gemm/methods, with BF16 weights. More rows, and codes, take the deepest step that it allows.
  Step in_place[2]{};
  Step packed[2]{};
  Step fused[2]{};
  Step pipelined[2]{};
  Step fed[2]{};

  // A larger A would leave L2 between one panel and the next.
  Index resident_bytes = kMostResidentBytes;
  // Whether L2 holds a step of 16-bit rows and the sums of a few panels, where all of A does not fit.
  bool holds_int16_step = false;
  // Rows of A at multiples of this many bytes compete for a few sets of L1, and are copied. Zero means never.
  Index colliding_a_stride = 0;
  // The same for rows of B's blocks and L2. They are packed in shallower steps.
  Index colliding_b_stride = 0;

  // With up to this many rows, a pipeline waits for memory and not for its products.
  Index waiting_rows = 0;
  // The rows that walk a narrow panel together.
  Index narrow_rows = 8;
  // The blocks of weights that are prefetched side by side.
  Index streams = 1;
  // Whether weights are prefetched no further than L2.
  bool stops_at_l2 = false;
  // If so, products leave the prefetching to the pass that decodes, and fetch no sums that will be needed later.
  bool lacks_fill_buffers = false;
};

// The depth of a BF16 panel that takes half of L1.
KT_INLINE Index step_in_l1(const Cpu& cpu) { return cpu.l1.bytes >= 32 << 10 ? 128 : 64; }

}  // namespace kt
