// The micro-kernel packs the panel itself, a few blocks at a time.
#pragma once

#include "gemm/strategy.h"

namespace kt::methods {

struct Fused : Strategy {
  static bool suits(const Planning& of) { return of.kernels.multiply_packing != nullptr && !of.plain; }
  static Index step(const Planning& of) { return of.step_among(of.tuning.fused); }

  KT_INLINE static void multiply(Call& call, PanelProduct& product, Index /*first*/, const CodedBlocks& weights) {
    call.kernels.multiply_packing(product, weights, call.transposed(), call.prefetcher);
  }
};

}  // namespace kt::methods
