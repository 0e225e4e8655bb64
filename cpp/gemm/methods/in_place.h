// BF16 blocks are a panel as they lie.
#pragma once

#include "gemm/strategy.h"

namespace kt::methods {

struct InPlace : Strategy {
  static bool suits(const Planning& of) { return !of.plain && !of.coded && of.forward; }
  static Index step(const Planning& of) { return of.step_among(of.tuning.in_place); }
  static Index walks(const Call& /*call*/, const CodedBlocks& /*weights*/, Index passes) { return passes; }

  // A single walk does best with one stream of addresses, fetched a little ahead of itself.
  static Blocks ahead(const Call& call, const Blocks& present, const Blocks& next, Index walks) {
    constexpr Index kDistance = 4096;
    if (walks > 1 || call.kernels.tuning.streams > 1) return next;
    return {present.first + kDistance, present.stride, present.bytes, present.count};
  }

  KT_INLINE static void multiply(Call& call, PanelProduct& product, Index /*first*/, const CodedBlocks& weights) {
    product.panel = reinterpret_cast<const Bf16*>(weights.blocks.first);
    call.kernels.multiply(product, call.prefetcher);
  }
};

}  // namespace kt::methods
