// Both sides are converted to 16-bit integers.
#pragma once

#include "gemm/int16_product.h"
#include "gemm/methods/packed.h"

namespace kt::methods {

struct Int16 : Strategy {
  static constexpr LeftForm kLeft = LeftForm::kInt16;

  static bool suits(const Planning& of) {
    const Int16Kernels* int16 = of.kernels.int16;
    const Index width = of.product.width;
    return int16 != nullptr && of.product.all_rows >= int16->least_rows(of.term.b.format()) &&
           width >= int16->least_panels * kPanel && width % kPanel == 0 && of.depth % kPanel == 0 &&
           (of.term.a_is_padded || unpadded_depth(of.term) % kPanel == 0) && of.term.has_plain_a();
  }
  static Index step(const Planning& /*of*/) { return kInt16Depth; }
  static bool takes_deep_blocks(const Planning& of) { return !steps_in_cache(of) && Strategy::takes_deep_blocks(of); }
  static Index group(const Planning& of) {
    if (of.a_stays_in_cache() || !steps_in_cache(of)) return Strategy::group(of);
    return of.tuning.resident_bytes / 2 / (output_count(of.product) * of.rows * kPanel * size_of(DType::kF32));
  }

  static Index passes(const Kernels& kernels, Index rows, Index /*width*/) { return kernels.int16->passes(rows); }
  static Index walks(const Call& call, const CodedBlocks& weights, Index passes) {
    if (feeds_int16(call.term.b.format())) return passes - 1;
    return packs(call, weights) && !turns(call, weights) ? passes + 1 : passes;
  }

  KT_INLINE static void multiply(Call& call, PanelProduct& product, Index first, const CodedBlocks& weights) {
    const Int16Row* a = call.a.int16_at(first);
    if (feeds_int16(call.term.b.format()) || turns(call, weights)) {
      return count_repeats(call, product,
                           multiply_codes_in_int16(call.kernels, product, a, weights, call.transposed(),
                                                   call.space.panel, call.prefetcher));
    }
    if (packs(call, weights)) call.kernels.pack_blocks(weights, call.transposed(), call.space.panel, call.prefetcher);
    product.panel = packs(call, weights) ? call.space.panel : reinterpret_cast<const Bf16*>(weights.blocks.first);
    count_repeats(call, product, multiply_in_int16(call.kernels, product, a, call.prefetcher));
  }

  KT_INLINE static void multiply_plain(Call& call, PanelProduct& product, Range step) {
    Packed::pack_plain(call, product, step);
    count_repeats(call, product,
                  multiply_in_int16(call.kernels, product, call.a.int16_at(step.begin), call.prefetcher));
  }

 private:
  // The rows are converted once, and kept. If they outgrow L2, one step of them goes through a few panels at a time.
  static bool steps_in_cache(const Planning& of) {
    const Planning first{of.kernels, of.product, of.product.terms.front()};
    const Index bytes = of.rows * ceil_div(first.depth, kInt16Depth) * Index{sizeof(Int16Row)};
    return of.tuning.holds_int16_step && 2 * bytes <= kLargeLeftBytes && Strategy::takes_deep_blocks(first);
  }

  static bool packs(const Call& call, const CodedBlocks& of) { return call.transposed() || of.code != Code::kBf16; }
  // Whether the kernel transposes the blocks itself.
  static bool turns(const Call& call, const CodedBlocks& of) {
    return call.transposed() && of.code == Code::kBf16 && call.kernels.int16->multiply_transposed != nullptr;
  }

  // `rows` went through floating point as well.
  static void count_repeats(const Call& call, const PanelProduct& product, Index rows) {
    call.worker.work.flops += 2 * rows * product.depth * kPanel;
  }
};

}  // namespace kt::methods
