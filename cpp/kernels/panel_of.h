#pragma once

#include "kernels/table.h"

namespace kt {

// The blocks as a BF16 panel: where they lie, or in `scratch`.
inline const Bf16* panel_of(const Kernels& kernels, const CodedBlocks& weights, bool turned, Bf16* scratch,
                            Prefetcher& prefetcher) {
  if (weights.code == Code::kBf16) {
    if (!turned) return reinterpret_cast<const Bf16*>(weights.blocks.first);
    kernels.turn(weights.blocks, scratch, prefetcher);
  } else {
    (turned ? kernels.decode_turned : kernels.decode)(weights, scratch, prefetcher);
  }
  return scratch;
}

}  // namespace kt
