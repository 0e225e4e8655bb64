// Planes of codes into panels. The products of values and scales are exact, so fusing them changes no bit.
#pragma once

#include "kernels/vector/planes.h"
#include "kernels/vector/rounding.h"

namespace kt::vector {
namespace {

// One line of N rows, whose place in their group is `scales`.
template <int N, class Decoder, class T>
KT_INLINE void decode_line(const std::uint32_t* words, const Line& line, const float* scales, T* to) {
  const Floats<N> scale = load<N>(scales);
  const Floats<N> offset = load<N>(Group::offset_of(scales));
  const Int8Decoder<N> halves[2] = {Decoder::upright(words, line, 0), Decoder::upright(words, line, 1)};
  KT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto [even, odd] = halves[i / 2].pair(i % 2);
    put<N>(to + i * kPanelRow, to_panel<N, T, false>(even * scale - offset, odd * scale - offset));
  }
}

// N inputs of four rows, transposed.
template <int N, class Decoder, class T>
KT_INLINE void transpose_lines(const std::uint32_t* words, const Line* lines, const float* scales, T* to) {
  const TransposedBytes<N> values = Decoder::transposed(words, lines);
  const float* const offsets = Group::offset_of(scales);
  KT_UNROLL
  for (int row = 0; row < 4; row += 2) {
    const auto [even, odd] = values.pair(row / 2);
    put<N>(to + row * kPanel,
           to_panel<N, T, false>(even * scales[row] - offsets[row], odd * scales[row + 1] - offsets[row + 1]));
  }
}

template <int N, class Decoder, bool Transposed, class Sink>
[[gnu::noinline]] void decode_planes(const CodedBlocks& coded, Sink& sink, Prefetcher& prefetcher) {
  using T = typename Sink::Element;
  constexpr Index kAtOnce = 16;  // rows, or inputs if transposed
  GroupWalk<N, true> walk(coded.records, Decoder::kUnit);
  const float* const scales = walk.group().scales;
  for (Index block = 0; block < coded.blocks.count; ++block, sink.next()) {
    const auto* words = coded.words(block);
    const Line* line = lines_of(coded.code);
    Pacer<kPanel> pacer(prefetcher);
    T* to = sink.block();
    walk.for_each_stretch([&](Index depth) KT_LAMBDA {
      constexpr Index kInputs = Transposed ? kAtOnce : kLineInputs;
      _Pragma("GCC unroll 1") for (; depth > 0; depth -= kInputs, line += kInputs / kLineInputs) {
        _Pragma("GCC unroll 1") for (Index row = 0; row < kPanel; row += Transposed ? 4 : kAtOnce) {
          pacer.fetch();
          if constexpr (!Transposed) pacer.fetch();
          KT_UNROLL
          for (Index i = 0; i < kAtOnce; i += N) {
            if constexpr (Transposed) {
              transpose_lines<N, Decoder>(words + row, line + i / kLineInputs, scales + row,
                                          to + row * kPanel + i * kColumnStep<T>);
            } else {
              decode_line<N, Decoder>(words + row + i, *line, scales + row + i, to + (row + i) * kColumnStep<T>);
            }
          }
        }
        to += kInputs * (Transposed ? kColumnStep<T> : kPanel);
      }
    });
  }
}

}  // namespace
}  // namespace kt::vector
