// The product of very few rows, which decodes in registers.
#pragma once

#include "kernels/vector/groups.h"

namespace kt::vector {
namespace {

// Sums codes times activations over a stretch, for R rows and V vectors, and scales the sums into c.
template <int N, class Decoder, int R, int V, class Pacing>
KT_INLINE void multiply_stretch(const std::uint32_t* words, const Group& group, Index depth,
                                const CodedProduct& product, const float* a, Index column, Pacing& pacer) {
  constexpr int kPairs = Decoder::kPairs;
  Floats<N> sums[R][V] = {};
  for (; depth > 0; depth -= 2 * kPairs, words += kPanel, a += 2 * kPairs) {
    Decoder decoders[V];
    KT_UNROLL
    for (int v = 0; v < V; ++v) {
      pacer.fetch();
      decoders[v] = Decoder::of(read<Words<N>>(words + column + v * N), group.zero_points + column + v * N);
    }
    KT_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        const Pair<N> values = decoders[v].pair(i);
        KT_UNROLL
        for (int r = 0; r < R; ++r) {
          sums[r][v] += values.even * a[r * product.a.stride + 2 * i];
          sums[r][v] += values.odd * a[r * product.a.stride + 2 * i + 1];
        }
      }
    }
  }
  KT_UNROLL
  for (int r = 0; r < R; ++r) {
    float* const c = static_cast<float*>(product.c.data) + r * product.c.stride + column;
    KT_UNROLL
    for (int v = 0; v < V; ++v) {
      store(c + v * N, load<N>(c + v * N) + sums[r][v] * load<N>(group.scales + column + v * N));
    }
  }
}

template <int N, class Decoder, int R>
void multiply_blocks(const CodedBlocks& coded, const CodedProduct& arguments, Prefetcher& prefetcher) {
  constexpr int kVectors = N == 16 ? 4 : 4 / R;
  const CodedProduct product = arguments;  // a copy, which the stores cannot alias
  GroupWalk<N, false> walk(coded.records, Decoder::kUnit);
  const auto* a = static_cast<const float*>(product.a.data);
  for (Index block = 0; block < coded.blocks.count; ++block) {
    const auto* words = reinterpret_cast<const std::uint32_t*>(coded.blocks.first + block * coded.blocks.stride);
    Pacer<kLinesOf<Decoder> * kPanel / N> pacer(prefetcher);
    walk.for_each_stretch([&](Index depth) KT_LAMBDA {
      _Pragma("GCC unroll 1") for (Index column = 0; column < kPanel; column += Index{kVectors} * N) {
        multiply_stretch<N, Decoder, R, kVectors>(words, walk.group(), depth, product, a, column, pacer);
      }
      a += depth;
      words += depth / (2 * Decoder::kPairs) * kPanel;
    });
  }
}

template <int N>
void multiply_codes(const CodedBlocks& coded, const CodedProduct& product, Prefetcher& prefetcher) {
  static_assert(kFewRows == 2);
  with_decoder<N>(coded.code, [&]<class Decoder>(Decoder*) KT_LAMBDA {
    (product.rows == 1 ? multiply_blocks<N, Decoder, 1> : multiply_blocks<N, Decoder, 2>)(coded, product, prefetcher);
  });
}

}  // namespace
}  // namespace kt::vector
