// B's own codes are multiplied as 8-bit integers.
#pragma once

#include "gemm/strategy.h"

namespace kt::methods {

struct Int8 : Strategy {
  static constexpr LeftForm kLeft = LeftForm::kInt8;

  static bool suits(const Planning& of) {
    return of.kernels.int8 != nullptr && feeds_int8(of.term.b.format()) && of.term.has_plain_a();
  }
  static Index step(const Planning& /*of*/) { return kInt8Depth; }
  static Index passes(const Kernels& kernels, Index rows, Index /*width*/) { return kernels.int8->passes(rows); }
  static Index walks(const Call& call, const CodedBlocks& weights, Index passes) {
    return call.kernels.int8->reads_in_place(int8_weights(call.term, weights)) ? passes : passes + 1;
  }

  KT_INLINE static void multiply(Call& call, PanelProduct& product, Index first, const CodedBlocks& weights) {
    call.kernels.int8->pack_and_multiply(product, call.a.int8_at(first), int8_weights(call.term, weights),
                                         call.space.panel, call.prefetcher);
  }
};

}  // namespace kt::methods
