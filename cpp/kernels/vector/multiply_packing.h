// The product that packs its weights as it goes: a few blocks into L1, then all of the rows through them. A tier that
// multiplies FP32 gets them widened.
#pragma once

#include "kernels/vector/decode.h"
#include "kernels/vector/multiply.h"

namespace kt::vector {
namespace {

// A sink that multiplies by the blocks as soon as they fill its panel.
template <class Tier>
class ProductSink {
 public:
  using Element = typename Tier::Operand;

  KT_INLINE ProductSink(const PanelProduct& product, Prefetcher& prefetcher)
      : product_(product), tiling_(product.rows, Tier::kRows), prefetcher_(prefetcher), left_(product.depth) {
    product_.depth = 0;
  }

  KT_INLINE Element* block() { return panel_ + product_.depth * kPanel; }

  KT_INLINE void next() {
    product_.depth += kPanel;
    if (product_.depth == kDepth || product_.depth == left_) flush();
  }

 private:
  static constexpr Index kDepth = std::is_same_v<Element, float> ? kPanel : 2 * kPanel;

  [[gnu::noinline]] void flush() {
    tiling_.for_each({0, tiling_.count()}, [this](Tiles tiles) KT_LAMBDA {
      multiply_prefetching<Tier, Element>(product_, panel_, tiles, prefetcher_);
    });
    product_.a.data = static_cast<Element*>(product_.a.data) + product_.depth;
    product_.accumulate = true;
    left_ -= product_.depth;
    product_.depth = 0;
  }

  alignas(kCacheLine) Element panel_[kDepth * kPanel];
  PanelProduct product_;
  Tiling tiling_;
  Prefetcher& prefetcher_;
  Index left_;
};

template <class Tier>
void multiply_packing(const PanelProduct& product, const CodedBlocks& weights, bool transposed,
                      Prefetcher& prefetcher) {
  ProductSink<Tier> sink(product, prefetcher);
  pack_into<Tier::kLanes>(weights, transposed, sink, prefetcher);
}

}  // namespace
}  // namespace kt::vector
