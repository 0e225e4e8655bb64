#pragma once

#include "gemm/product.h"
#include "runtime/runtime.h"

namespace kt {

// For rows of integers that outgrow `Workspace::left`.
inline constexpr Index kLargeLeftBytes = Index{8} << 20;

// One thread's scratch. Operands are declared as floats, which is the larger type.
struct Workspace {
  static constexpr Index kLeftBytes = Index{704} << 10;
  static constexpr Index kSumRows = 8 * kRowBlock;

  Bf16 panel[kMaxDepthStep * kPanel];
  Bf16 pipeline[2][kMaxPipelinedStep * kPanel];  // the panel in use, and the next
  float left[kLeftBytes / sizeof(float)];        // A, where it has to be packed
  float sums[kSumRows * kPanel];
  float term[kRowBlock * kPanel];  // a term that cannot share its output's accumulator
  float staging[kMaxDepthStep * kPanel];
};
static_assert(sizeof(Workspace) <= kWorkerScratchBytes);

// What `Workspace::pipeline[half]` holds.
struct PackedAhead {
  Blocks blocks;
  Direction direction = Direction::kForward;
  Index half = 0;
};

}  // namespace kt
