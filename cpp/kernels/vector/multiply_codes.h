// The product of very few rows, which decodes in registers.
#pragma once

#include "kernels/vector/planes.h"

namespace kt::vector {
namespace {

// Sums codes times activations over a stretch, for R rows and V vectors, and scales the sums into c.
template <int N, class Decoder, int R, int V, class Pacing>
KT_INLINE void multiply_stretch(const std::uint32_t* words, const Group& group, Index depth,
                                const PanelProduct& product, const float* a, Index column, Pacing& pacer) {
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

// The same for a format with offsets, which are multiplied by the sum of the activations.
template <int N, class Decoder, int R, int V, class Pacing>
KT_INLINE void multiply_lines(const std::uint32_t* words, const Line* line, const Group& group, Index depth,
                              const PanelProduct& product, const float* a, Index column, Pacing& pacer) {
  Floats<N> sums[R][V] = {};
  Floats<4> totals[R] = {};
  _Pragma("GCC unroll 1") for (; depth > 0; depth -= kLineInputs, ++line) {
    KT_UNROLL
    for (int half = 0; half < 2; ++half, a += 4) {
      KT_UNROLL
      for (int r = 0; r < R; ++r) totals[r] += load<4>(a + r * product.a.stride);
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        if (half == 0 || Decoder::kPairs == 2) pacer.fetch();
        const Int8Decoder<N> decoder = Decoder::upright(words + column + v * N, *line, half);
        KT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Floats<N> values = signed_byte<N>(decoder.words, i);
          KT_UNROLL
          for (int r = 0; r < R; ++r) sums[r][v] += values * a[r * product.a.stride + i];
        }
      }
    }
  }
  KT_UNROLL
  for (int r = 0; r < R; ++r) {
    float* const c = static_cast<float*>(product.c.data) + r * product.c.stride;
    const float total = sum_lanes<4>(totals[r]);
    KT_UNROLL
    for (int v = 0; v < V; ++v) {
      const Index at = column + v * N;
      store(c + at, load<N>(c + at) + (sums[r][v] * load<N>(group.scales + at) - total * load<N>(group.offsets + at)));
    }
  }
}

template <int N, class Decoder, int R>
void multiply_blocks(const CodedBlocks& coded, const PanelProduct& arguments, Prefetcher& prefetcher) {
  constexpr int kVectors = N == 16 ? 4 : 4 / R;
  const PanelProduct product = arguments;  // a copy, which the stores cannot alias
  GroupWalk<N, false> walk(coded.records, Decoder::kUnit);
  const auto* a = static_cast<const float*>(product.a.data);
  for (Index block = 0; block < coded.blocks.count; ++block) {
    const auto* words = coded.words(block);
    const Line* line = lines_of(coded.code);
    Pacer<kLinesOf<Decoder> * kPanel / N> pacer(prefetcher);
    walk.for_each_stretch([&](Index depth) KT_LAMBDA {
      _Pragma("GCC unroll 1") for (Index column = 0; column < kPanel; column += Index{kVectors} * N) {
        if constexpr (kDecodesPlanes<Decoder>) {
          multiply_lines<N, Decoder, R, kVectors>(words, line, walk.group(), depth, product, a, column, pacer);
        } else {
          multiply_stretch<N, Decoder, R, kVectors>(words, walk.group(), depth, product, a, column, pacer);
        }
      }
      a += depth;
      line += depth / kLineInputs;
      if constexpr (!kDecodesPlanes<Decoder>) words += depth / (2 * Decoder::kPairs) * kPanel;
    });
  }
}

template <int N>
void multiply_codes(const CodedBlocks& coded, const PanelProduct& product, Prefetcher& prefetcher) {
  static_assert(kFewRows == 2);
  with_decoder<N>(coded, [&]<class Decoder>(Decoder*) KT_LAMBDA {
    (product.rows == 1 ? multiply_blocks<N, Decoder, 1> : multiply_blocks<N, Decoder, 2>)(coded, product, prefetcher);
  });
}

}  // namespace
}  // namespace kt::vector
