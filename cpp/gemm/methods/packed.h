// The panel is packed into scratch first. This serves every term on every tier.
#pragma once

#include "gemm/strategy.h"

namespace kt::methods {

struct Packed : Strategy {
  static bool suits(const Planning& /*of*/) { return true; }
  static Index step(const Planning& of) {
    if (of.lies_across_panels()) return 2 * kPanel;
    // A sum over rows may come in several products, cut at multiples of kRowBlock.
    if (of.product.width < kPanel) return of.term.a_is_transposed ? kRowBlock : 8 * kPanel;
    const Index colliding = of.tuning.colliding_b_stride;
    if (of.plain || (!of.forward && colliding > 0 && of.term.b.row_stride() % colliding == 0)) return 4 * kPanel;
    return of.step_among(of.tuning.packed);
  }
  static Index walks(const Call& call, const CodedBlocks& /*weights*/, Index passes) {
    return call.kernels.tuning.lacks_fill_buffers ? 1 : passes + 1;
  }

  KT_INLINE static void multiply(Call& call, PanelProduct& product, Index /*first*/, const CodedBlocks& weights) {
    call.kernels.pack_blocks(weights, call.transposed(), call.space.panel, call.prefetcher);
    product.panel = call.space.panel;
    call.kernels.multiply(product, call.prefetcher);
  }

  KT_INLINE static void multiply_plain(Call& call, PanelProduct& product, Range step) {
    pack_plain(call, product, step);
    call.kernels.multiply(product, call.prefetcher);
  }

  KT_INLINE static void pack_plain(const Call& call, PanelProduct& product, Range step) {
    const Kernels& kernels = call.kernels;
    Submatrix part = call.plain_part(step);
    if (call.term.b_mask.row_keys != nullptr) {
      const Rows masked{call.space.staging, part.rows.type, kPanel};
      kernels.copy(std::exchange(part.rows, masked), masked, part.count, part.length, part.length, 1);
      kernels.drop(masked, part.count, part.length, call.term.b_mask.from(step.begin, call.panel * kPanel));
    }
    product.depth = round_up(step.size(), kernels.depth_multiple);
    product.panel = call.space.panel;
    const Index width = call.transposed() ? part.length : part.count;
    const auto pack = call.transposed() ? kernels.pack_rows : kernels.pack_columns;
    pack({part.rows, step.size(), width, call.space.panel, product.depth, product.width});
  }
};

}  // namespace kt::methods
