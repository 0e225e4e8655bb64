// The product for cores that widen BF16 on the same units that multiply. A block that is turned or decoded is written
// as FP32, in L1, for all of the rows. `Tier::widens_ahead()` says whether this CPU is one of them.
#pragma once

#include "kernels/vector/decode.h"
#include "kernels/vector/multiply.h"

namespace kt::vector {
namespace {

// A sink that multiplies by each block as soon as it is written.
template <class Tier>
class ProductSink {
 public:
  using Element = float;

  KT_INLINE ProductSink(const Gemm& gemm, Prefetcher& prefetcher)
      : gemm_(gemm), tiling_(gemm.rows, Tier::kRows), prefetcher_(prefetcher) {
    gemm_.depth = kPanel;
  }

  KT_INLINE float* block() { return block_; }

  [[gnu::noinline]] void next() {
    tiling_.for_each({0, tiling_.count()}, [this](Tiles tiles) KT_LAMBDA {
      multiply_prefetching<Tier, float>(gemm_, block_, tiles, prefetcher_);
    });
    gemm_.a.data = static_cast<float*>(gemm_.a.data) + kPanel;
    gemm_.accumulate = true;
  }

 private:
  alignas(kCacheLine) float block_[kBlockElements];
  Gemm gemm_;
  Tiling tiling_;
  Prefetcher& prefetcher_;
};

template <class Tier>
void multiply_widening(const Gemm& gemm, const CodedBlocks& weights, bool turned, Prefetcher& prefetcher) {
  constexpr int kLanes = Tier::kLanes;
  ProductSink<Tier> sink(gemm, prefetcher);
  if (weights.code == Code::kBf16) return turn_into<kLanes>(weights.blocks, sink, prefetcher);
  if (turned) return decode_turned_into<kLanes>(weights, sink, prefetcher);
  decode_into<kLanes>(weights, sink, prefetcher);
}

// The step only sets how far ahead to prefetch.
template <class Tier>
Index widening_step(PanelSource source) {
  if (!Tier::widens_ahead()) return 0;
  return source == PanelSource::kDecoded ? 8 * kPanel : 4 * kPanel;
}

}  // namespace
}  // namespace kt::vector
