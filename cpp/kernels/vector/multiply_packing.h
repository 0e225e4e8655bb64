// The two products that pack their own weights.
#pragma once

#include "kernels/vector/bands.h"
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

// Packs a few blocks into L1, then takes all of the rows through them. A tier that multiplies FP32 gets them widened.
template <class Tier>
void multiply_packing(const PanelProduct& product, const CodedBlocks& weights, bool transposed,
                      Prefetcher& prefetcher) {
  ProductSink<Tier> sink(product, prefetcher);
  pack_into<Tier::kLanes>(weights, transposed, sink, prefetcher);
}

constexpr int kLeastPackingHeight = 4;

// Packs one band during each block of the depth, or two if `doubled`.
template <class Packer>
struct PackingWalk {
  static constexpr bool kFullWidth = true;
  static constexpr bool kByBlocks = true;

  const Packer& packer;
  Prefetcher& prefetcher;
  bool stops_at_l2;
  bool doubled;
  Index bands_done = 0;

  KT_INLINE void operator()(Index& k, Index /*depth*/, const auto& step) {
    const Index band_mask = (doubled ? kPanel / 2 : kPanel) - 1;
    Prefetcher::Run run = prefetcher.next_run();
    do {
      packer.with_band(bands_done++, [&](const auto& pack) KT_LAMBDA {
        do {
          KT_UNROLL
          for (int j = 0; j < 2; ++j) {
            if (j == 0 || doubled) {
              prefetch_weights(run.address + j * Packer::kLines * kCacheLine, Packer::kLines, !stops_at_l2);
              pack();
            }
            step(2 * j);
            step(2 * j + 1);
          }
          run.address += 4 * run.step;
          k += kPanel / kTilesInBand;
          opaque(k);
        } while ((k & band_mask) != 0);
      });
    } while (k % kPanel != 0);
  }
};

// The last tiles do the packing, when the weights have had longest to arrive.
template <class Tier, class Packer>
KT_INLINE void multiply_step(const PanelProduct& product, const Tiling& tiling, const Packer& packer, Index bands,
                             Prefetcher& prefetcher) {
  PackingWalk<Packer> walk{packer, prefetcher, product.stops_at_l2, tiling.count() < kBands};
  const Index for_each_tile = product.depth / kPanel * (walk.doubled ? 2 : 1);
  Index plain = tiling.count();
  if (product.rows >= kLeastPackingHeight * tiling.count()) {
    for (Index left = bands; plain > 0 && left >= for_each_tile; left -= for_each_tile) --plain;
  }

  tiling.for_each({0, plain}, [&](Tiles tiles)
                                  KT_LAMBDA { multiply_prefetching<Tier>(product, product.panel, tiles, prefetcher); });
  tiling.for_each({plain, tiling.count()}, [&](Tiles tiles) KT_LAMBDA {
    with_constant<kLeastPackingHeight, Tier::kRows>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
      static_assert(Tier::kVectors * Tier::kLanes == kPanel, "a tile must walk the panel once");
      multiply_tiles<Tier, R, Tier::kVectors>(product, product.panel, tiles, walk);
    });
    walk.bands_done += tiles.count * for_each_tile;
  });
  // Very few rows, or a step that is shallower than the next, leave some over.
  for (Index band = walk.bands_done; band < bands; ++band) {
    packer.with_band(band, [](const auto& pack) KT_LAMBDA {
      _Pragma("GCC unroll 1") for (Index tile = 0; tile < kTilesInBand; ++tile) pack();
    });
  }
}

// Goes through the steps of a pipeline's weights, then through those that follow, and then stays empty.
class StepCursor {
 public:
  KT_INLINE explicit StepCursor(const Pipeline& pipeline)
      : panels_(&pipeline.weights), following_(&pipeline.following), each_(pipeline.step / kPanel) {}

  KT_INLINE Index panel() const { return panel_; }
  KT_INLINE Index first_block() const { return block_; }
  KT_INLINE Index block_count() const { return lesser(each_, panels_->first.blocks.count - block_); }
  KT_INLINE bool has_left_weights() const { return panels_ == following_; }

  KT_INLINE CodedBlocks weights() const {
    CodedBlocks some = panels_->first.some({block_, block_ + block_count()});
    some.blocks.first += panel_ * some.blocks.bytes;
    some.records.first_column += panel_ * kPanel;
    return some;
  }

  KT_INLINE void advance() {
    if (++panel_ < panels_->count) return;
    panel_ = 0;
    block_ += block_count();
    if (block_count() > 0 || has_left_weights()) return;
    panels_ = following_;
    block_ = 0;
  }

 private:
  const AdjacentPanels* panels_;
  const AdjacentPanels* following_;
  Index each_;
  Index panel_ = 0;
  Index block_ = 0;
};

template <class Tier, class Packer>
[[gnu::noinline]] void run_pipeline(const PanelProduct& arguments, const Pipeline& pipeline) {
  const Tiling tiling(arguments.rows, Tier::kRows);
  StepCursor now(pipeline);
  StepCursor next = now;
  next.advance();
  const Prefetcher pace(now.weights().blocks, passes<Tier>(arguments.rows) * now.block_count());
  PanelProduct product = arguments;
  Packer packer;
  for (int half = 0; !now.has_left_weights(); half ^= 1) {
    StepCursor later = next;
    later.advance();
    product.a.data = static_cast<Bf16*>(arguments.a.data) + now.first_block() * kPanel;
    product.panel = pipeline.panels[half];
    product.c.data = static_cast<float*>(arguments.c.data) + now.panel() * pipeline.c_step;
    product.depth = now.block_count() * kPanel;
    product.accumulate = arguments.accumulate || now.first_block() > 0;
    Prefetcher prefetcher = pace.of(later.weights().blocks);
    packer.select(next.weights(), pipeline.panels[half ^ 1]);
    multiply_step<Tier>(product, tiling, packer, next.block_count() * kBands, prefetcher);
    now = next;
    next = later;
  }
}

// Packs the next panel as it goes. Products keep only two of a core's vector pipes busy, so a few shuffles, conversions
// and stores between them cost little; on their own they would wait for the caches.
template <class Tier>
void multiply_pipelined(const PanelProduct& product, const Pipeline& pipeline) {
  constexpr int kLanes = Tier::kLanes;
  const CodedBlocks& weights = pipeline.weights.first;
  if (weights.code == Code::kBf16) return run_pipeline<Tier, TransposingPacker<kLanes>>(product, pipeline);
  with_decoder<kLanes>(weights, [&]<class Decoder>(Decoder*) KT_LAMBDA {
    if (pipeline.transposed) return run_pipeline<Tier, DecodingPacker<kLanes, Decoder, true>>(product, pipeline);
    run_pipeline<Tier, DecodingPacker<kLanes, Decoder, false>>(product, pipeline);
  });
}

}  // namespace
}  // namespace kt::vector
