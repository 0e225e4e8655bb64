// Integer codes whose groups are not runs of columns. Every column fetches its own scales.
#pragma once

#include "kernels/vector/rounding.h"

namespace kt::vector {
namespace {

template <int N, class Decoder, class Sink>
[[gnu::noinline]] void decode_reordered(const CodedBlocks& coded, Sink& sink, Prefetcher& prefetcher) {
  using T = typename Sink::Element;
  static constexpr std::uint32_t kNoZeroPoints[N] = {};
  const Index size = size_of(coded.records.type);
  const float usual_zero_point = coded.code == Code::kInt4 ? 8 : 0;
  for (Index block = 0; block < coded.blocks.count; ++block, sink.next()) {
    const Records records = coded.records.from(block);
    const auto* words = coded.words(block);
    const std::uint16_t* groups = records.column_groups + records.first_column;
    const auto scaled = [&](Floats<N> values, Index row, Index group) KT_LAMBDA {
      const std::byte* record = records.first + group * records.bytes;
      const auto zero_points = records.zero_points ? to_floats<N>(load_bytes<N>(record + kPanel * size + row))
                                                   : splat<Floats<N>>(usual_zero_point);
      return (values * Decoder::kUnit - zero_points) * load_scales<N>(records.type, record + row * size);
    };
    Pacer<kLinesOf<Decoder> * kPanel / N> pacer(prefetcher);
    T* to = sink.block();
    for (Index line = 0; line < kLinesOf<Decoder>; ++line, words += kPanel) {
      _Pragma("GCC unroll 1") for (Index row = 0; row < kPanel; row += N) {
        pacer.fetch();
        const auto decoder = Decoder::of(read<Words<N>>(words + row), kNoZeroPoints);
        KT_UNROLL
        for (Index i = 0; i < Decoder::kPairs; ++i) {
          const auto [even, odd] = decoder.pair(i);
          put<N>(to + i * kPanelRow + row * kColumnStep<T>,
                 to_panel<N, T, false>(scaled(even, row, groups[2 * i]), scaled(odd, row, groups[2 * i + 1])));
        }
      }
      groups += 2 * Decoder::kPairs;
      to += Decoder::kPairs * kPanelRow;
    }
  }
}

}  // namespace
}  // namespace kt::vector
