// BF16 blocks to the 16-bit codes of their transposes, without leaving L1. A whole panel is as large as Zen 4's L1, so
// each pass over one waits for L2. Here a tile's columns are transposed to where their codes will be, measured on the
// way, and then converted in place.
#pragma once

#include "kernels/vector/int16.h"
#include "kernels/vector/transpose.h"

namespace kt::vector {
namespace {

// The tiles across a panel together take one run of the prefetcher for each block.
template <class Tier>
KT_INLINE void transpose_columns(const Blocks& blocks, Index column, Int16Panel<Tier>& panel, float* greatest,
                                 Prefetcher& prefetcher) {
  constexpr int N = Tier::kLanes;
  constexpr int V = Tier::kVectors;
  constexpr Index kPairsAtOnce = N / 4;
  constexpr Index kAcross = kPanel / (Index{V} * N);
  Greatest<N> most[V];
  auto* to = panel.codes;
  for (Index first = 0; first < blocks.count; first += kAcross) {
    Pacer<kAcross * kPanel / 2 / kPairsAtOnce> pacer(prefetcher);
    for (Index block = first; block < lesser(first + kAcross, blocks.count); ++block) {
      const Bf16* from = reinterpret_cast<const Bf16*>(blocks.first + block * blocks.stride) + column / 2 * kPanelRow;
      _Pragma("GCC unroll 2") for (Index pair = 0; pair < kPanel / 2; pair += kPairsAtOnce, to += kPairsAtOnce) {
        pacer.fetch();
        KT_UNROLL
        for (int v = 0; v < V; ++v) {
          transpose_patch<N>(from + v * N / 2 * kPanelRow + 4 * pair, [&](int i, Words<N> pairs) KT_LAMBDA {
            to[i][v] = pairs;
            most[v].add(pairs);
          });
        }
      }
    }
  }
  KT_UNROLL
  for (int v = 0; v < V; ++v) most[v].write_to(greatest + v * N);
}

template <class Tier>
void multiply_int16_transposed(const PanelProduct& product, const Int16Row* rows, const Blocks& weights,
                               std::uint8_t* missed, Prefetcher& prefetcher) {
  constexpr Index kColumns = Index{Tier::kVectors} * Tier::kLanes;
  multiply_columns<Tier>(product, rows, missed, prefetcher, [&](Index column, Int16Panel<Tier>& panel) KT_LAMBDA {
    alignas(kCacheLine) float greatest[kColumns];
    transpose_columns<Tier>(weights, column, panel, greatest, prefetcher);
    convert<Tier, 2 * kColumns>(reinterpret_cast<const Bf16*>(panel.codes), product.depth, greatest, panel, prefetcher);
  });
}

}  // namespace
}  // namespace kt::vector
