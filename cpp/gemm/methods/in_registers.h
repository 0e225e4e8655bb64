// Codes are decoded as they are multiplied.
#pragma once

#include <algorithm>

#include "gemm/strategy.h"

namespace kt::methods {

struct InRegisters : Strategy {
  static constexpr LeftForm kLeft = LeftForm::kFloats;

  static bool suits(const Planning& of) {
    return of.coded && of.forward && of.rows <= kFewRows && !of.term.b.format().reordered;
  }
  static Index step(const Planning& /*of*/) { return kMaxDepthStep; }
  static Index passes(const Kernels& /*kernels*/, Index /*rows*/, Index /*width*/) { return 1; }
  static Index walks(const Call& /*call*/, const CodedBlocks& /*weights*/, Index passes) { return passes; }

  KT_INLINE static void multiply(Call& call, PanelProduct& product, Index /*first*/, const CodedBlocks& weights) {
    for (Index row = 0; !product.accumulate && row < product.rows; ++row)
      std::fill_n(product.c.row<float>(row), kPanel, 0.0F);
    product.queue->fetch(product.queue->size());
    call.kernels.multiply_codes(weights, product, call.prefetcher);
  }
};

}  // namespace kt::methods
