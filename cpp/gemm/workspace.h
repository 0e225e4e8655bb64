#pragma once

#include "gemm/product.h"
#include "runtime/runtime.h"

namespace kt {

// One thread's scratch. Operands are declared as floats, which is the larger type.
struct Workspace {
  static constexpr Index kLeftBytes = Index{704} << 10;
  static constexpr Index kSumRows = 8 * kRowBlock;
  // Not a multiple of 4 KiB, which would put every row in one cache set.
  static constexpr Index kStagingStride = kInt16Depth + 32;

  Bf16 panel[kMaxDepthStep * kPanel];
  Bf16 pipeline[2][kMaxPipelinedStep * kPanel];  // the panel in use, and the next
  float left[kLeftBytes / sizeof(float)];        // A, where it has to be packed
  float sums[kSumRows * kPanel];
  float term[kRowBlock * kPanel];    // a term that cannot share its output's accumulator
  float missed[kRowBlock * kPanel];  // the rows that integers left out
  float staging[kRowBlock * kStagingStride];
};
static_assert(sizeof(Workspace) <= kWorkerScratchBytes);

}  // namespace kt
