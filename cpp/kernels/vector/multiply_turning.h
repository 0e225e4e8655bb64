// The product that turns the next blocks as it goes. Products keep only two of a core's vector pipes busy, so a few
// shuffles and stores between them cost little; on their own they would wait for the caches.
#pragma once

#include "kernels/vector/multiply.h"
#include "kernels/vector/turn.h"

namespace kt::vector {
namespace {

constexpr int kLeastTurningHeight = 4;

// Turns one band during each block of the depth, or two if `doubled`.
template <int N>
struct TurningWalk {
  static constexpr bool kFullWidth = true;
  static constexpr bool kByBlocks = true;
  static constexpr Index kBandBytes = kBandElements * sizeof(Bf16);
  static constexpr Index kPieceBytes = kBandBytes / kPiecesInBand;

  const Turning& turning;
  bool doubled;
  Index bands_done = 0;

  KT_INLINE void operator()(Index& k, Index /*depth*/, const auto& step) {
    const Index block = bands_done / kBands;
    const Index band = bands_done % kBands;
    bands_done += doubled ? 2 : 1;
    const std::byte* const source = turning.blocks.first + block * turning.blocks.stride;
    const Bf16* from = reinterpret_cast<const Bf16*>(source) + band * kBandElements;
    Bf16* to = turning.panel + block * kBlockElements + band * kLineElements;
    const Blocks& later = turning.later;
    const std::byte* ahead = (block < later.count ? later.first + block * later.stride : source) + band * kBandBytes;
    do {
      KT_UNROLL
      for (int j = 0; j < 2; ++j) {
        if (j == 0 || doubled) {
          KT_UNROLL
          for (Index i = 0; i < kPieceBytes; i += kCacheLine) prefetch_to_l1(ahead + i);
          ahead += kPieceBytes;
          opaque(ahead);
          turn_piece<N>(from + j * kBandElements, to + j * kLineElements);
        }
        step(2 * j);
        step(2 * j + 1);
      }
      k += kPanel / kPiecesInBand;
      opaque(k);
      to_next_piece(from, to);
    } while (k % kPanel != 0);
  }
};

// The last tiles do the turning, when the weights have had longest to arrive.
template <class Tier>
void multiply_turning(const Gemm& gemm, const Turning& next, Prefetcher& prefetcher) {
  const Tiling tiling(gemm.rows, Tier::kRows);
  TurningWalk<Tier::kLanes> walk{next, tiling.count() < kBands};
  const Index bands = next.blocks.count * kBands;
  const Index for_each_tile = gemm.depth / kPanel * (walk.doubled ? 2 : 1);
  Index plain = tiling.count();
  for (Index left = bands; plain > 0 && left >= for_each_tile; left -= for_each_tile) --plain;

  tiling.for_each({0, plain},
                  [&](Tiles tiles) KT_LAMBDA { multiply_prefetching<Tier>(gemm, gemm.panel, tiles, prefetcher); });
  tiling.for_each({plain, tiling.count()}, [&](Tiles tiles) KT_LAMBDA {
    with_height<kLeastTurningHeight, Tier::kRows>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
      static_assert(Tier::kVectors * Tier::kLanes == kPanel, "a tile must walk the panel once");
      multiply_tiles<Tier, R, Tier::kVectors>(gemm, gemm.panel, tiles, walk);
    });
    walk.bands_done += tiles.count * for_each_tile;
  });
  // A step that is shallower than the next leaves some over.
  walk.doubled = false;
  for (Index k = 0; walk.bands_done < bands;) walk(k, 0, [](int) KT_LAMBDA {});
}

// The two panels should stay in L1. With many rows, it matters more to start and end a tile seldom.
template <class Tier>
Index turning_step(Index rows) {
  if (rows < 2 * kLeastTurningHeight) return 0;
  if (rows <= 3 * Tier::kRows) return kPanel;
  return rows <= 16 * Tier::kRows ? 2 * kPanel : 4 * kPanel;
}

}  // namespace
}  // namespace kt::vector
