// Blocks of codes into panels, as they lie or transposed.
#pragma once

#include "base/pages.h"
#include "kernels/vector/planes.h"
#include "kernels/vector/rounding.h"
#include "kernels/vector/transpose.h"

namespace kt::vector {
namespace {

// Whole cache lines of a panel, in as few vectors as keeps the registers free.
template <int N>
constexpr Index kRowsAtOnce = N == 16 ? kPanel : 16;

// Calls `body(to_pairs)`. `to_pairs(decoder, i, even_scale, odd_scale)` gives pair i as a vector of the panel.
template <int N, class T, class Decoder, class Body>
KT_INLINE void with_scaling(const Records& records, const Group& group, const Body& body) {
  if constexpr (std::is_same_v<Decoder, Fp8Decoder<N>> && kHasLookup<N>) {
    if (!records.per_row && group.scales[0] >= kLeastScale) {
      return body(
          [table = Fp8Table<N>::of(group.scales[0])](const Decoder& decoder, int i, const Scale<N>&, const Scale<N>&)
              KT_LAMBDA { return table.pairs(decoder.codes, i); });
    }
  }
  if constexpr (kRoundsByMultiplying<N> && !Decoder::kExact) {
    // Eight bits of scale leave room for the rounding's factors, which then cost nothing for each weight.
    if (records.type == ScaleType::kBf16) {
      return body([](const auto& decoder, int i, const Scale<N>& even_scale, const Scale<N>& odd_scale) KT_LAMBDA {
        const Pair<N> values = decoder.pair(i);
        return to_panel<N, T, true>(rounded_product<N>(values.even, even_scale),
                                    rounded_product<N>(values.odd, odd_scale));
      });
    }
  }
  body([](const auto& decoder, int i, const Scale<N>& even_scale, const Scale<N>& odd_scale) KT_LAMBDA {
    const Pair<N> values = decoder.pair(i);
    return to_panel<N, T, Decoder::kExact>(values.even * even_scale.value, values.odd * odd_scale.value);
  });
}

// The words of N rows, whose place in their group is `first_scale`.
template <int N, class Decoder, class T>
KT_INLINE void decode_vector(const std::uint32_t* words, const float* first_scale, const Scale<N>& scale, T* to,
                             const auto& to_pairs) {
  const auto decoder = Decoder::of(read<Words<N>>(words), Group::zero_point_of(first_scale));
  KT_UNROLL
  for (int i = 0; i < Decoder::kPairs; ++i) put<N>(to + i * kPanelRow, to_pairs(decoder, i, scale, scale));
}

// Of four rows.
template <int N>
struct QuadScales {
  Scale<N> scales[4];
  Words<N> zero_points;

  KT_INLINE static QuadScales of(const float* first) {
    using Row = Scale<N>;
    return {{Row::of_row(first), Row::of_row(first + 1), Row::of_row(first + 2), Row::of_row(first + 3)},
            repeat_quad<N>(Group::zero_point_of(first))};
  }
};

// N inputs of four rows, transposed.
template <int N, class Decoder, class T>
KT_INLINE void transpose_quad(Words<N> quads, const QuadScales<N>& quad, T* to, const auto& to_pairs) {
  const auto decoder = Decoder::transposed(quads, quad.zero_points);
  put<N>(to, to_pairs(decoder, 0, quad.scales[0], quad.scales[1]));
  put<N>(to + kPanelRow, to_pairs(decoder, 1, quad.scales[2], quad.scales[3]));
}

// The lines of `words` into the same steps of a panel.
template <int N, class Decoder, class T, class ToPairs, class Pacing>
KT_INLINE void decode_stretch(const std::uint32_t* words, const Group& group, Index depth, T* panel,
                              const ToPairs& to_pairs, Pacing& pacer) {
  constexpr Index kPairs = Decoder::kPairs;
  // With the rows outside, a vector's scales stay in registers.
  _Pragma("GCC unroll 1") for (Index row = 0; row < kPanel; row += kRowsAtOnce<N>) {
    Scale<N> scales[kRowsAtOnce<N> / N];
    KT_UNROLL
    for (Index v = 0; v < kRowsAtOnce<N> / N; ++v) scales[v] = Scale<N>::of_rows(group.scales + row + v * N);
    const std::uint32_t* from = words + row;
    const std::uint32_t* const end = from + depth / (2 * kPairs) * kPanel;
    T* to = panel + row * kColumnStep<T>;
    do {
      KT_UNROLL
      for (Index at = 0; at < kRowsAtOnce<N>; at += N) {
        if (at % kWordsInLine == 0) pacer.fetch();
        decode_vector<N, Decoder>(from + at, group.scales + row + at, scales[at / N], to + at * kColumnStep<T>,
                                  to_pairs);
      }
      from += kPanel;
      to += kPairs * kPanelRow;
      opaque(from, to);
    } while (from != end);
  }
}

// The lines of `words` into the same columns of a panel. `depth` is a multiple of kWordsInLine.
template <int N, class Decoder, class T, class ToPairs, class Pacing>
KT_INLINE void transpose_stretch(const std::uint32_t* words, const Group& group, Index depth, T* panel,
                                 const ToPairs& to_pairs, Pacing& pacer) {
  _Pragma("GCC unroll 1") for (Index row = 0; row < kPanel; row += 4) {
    const auto quad = QuadScales<N>::of(group.scales + row);
    const std::uint32_t* from = words + row;
    T* to = panel + row * kPanel;
    T* const end = to + depth * kColumnStep<T>;
    do {
      pacer.fetch();
      KT_UNROLL
      for (Index step = 0; step < kWordsInLine; step += N) {
        const Words<N> quads = read_quads<N, Decoder::kPairs == 4>(from + step / (2 * Decoder::kPairs) * kPanel);
        transpose_quad<N, Decoder>(quads, quad, to + step * kColumnStep<T>, to_pairs);
      }
      from += kWordsInLine / (2 * Decoder::kPairs) * kPanel;
      to += kWordsInLine * kColumnStep<T>;
      opaque(from, to);
    } while (to != end);
  }
}

// One line of planes, for N rows whose place in their group is `scales`. The products of values and scales are exact,
// so fusing them changes no bit.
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

// A stretch of planes, from `line` on. Both that and `to` move to its end.
template <int N, class Decoder, bool Transposed, class T, class Pacing>
KT_INLINE void decode_lines(const std::uint32_t* words, const Line*& line, const float* scales, Index depth, T*& to,
                            Pacing& pacer) {
  constexpr Index kAtOnce = 16;  // rows, or inputs if transposed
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
}

template <int N, class Decoder, bool Transposed, class Sink>
[[gnu::noinline]] void decode_blocks(const CodedBlocks& coded, Sink& sink, Prefetcher& prefetcher) {
  using T = typename Sink::Element;
  constexpr Index kLines = Transposed || kDecodesPlanes<Decoder> ? kPanel / 4 : kLinesOf<Decoder>;
  GroupWalk<N, true> walk(coded.records, Decoder::kUnit);
  for (Index block = 0; block < coded.blocks.count; ++block, sink.next()) {
    const auto* words = coded.words(block);
    const Line* line = lines_of(coded.code);
    Pacer<kLines * kPanel / kWordsInLine> pacer(prefetcher);
    T* to = sink.block();
    walk.for_each_stretch([&](Index depth) KT_LAMBDA {
      if constexpr (kDecodesPlanes<Decoder>) {
        decode_lines<N, Decoder, Transposed>(words, line, walk.group().scales, depth, to, pacer);
      } else {
        with_scaling<N, T, Decoder>(coded.records, walk.group(), [&](const auto& to_pairs) KT_LAMBDA {
          if constexpr (Transposed) {
            transpose_stretch<N, Decoder>(words, walk.group(), depth, to, to_pairs, pacer);
          } else {
            decode_stretch<N, Decoder>(words, walk.group(), depth, to, to_pairs, pacer);
          }
        });
        words += depth / (2 * Decoder::kPairs) * kPanel;
        to += depth * (Transposed ? kColumnStep<T> : kPanel);
      }
    });
  }
}

template <int N, bool Transposed, class Sink>
KT_INLINE void decode_in_order(const CodedBlocks& coded, Sink& sink, Prefetcher& prefetcher) {
  with_decoder<N>(coded, [&]<class Decoder>(Decoder*)
                             KT_LAMBDA { decode_blocks<N, Decoder, Transposed>(coded, sink, prefetcher); });
}

// Integer codes whose groups are not runs of columns. Every column fetches its own scales.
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

template <int N, class Sink>
void decode_into(const CodedBlocks& coded, Sink& sink, Prefetcher& prefetcher) {
  if (coded.records.column_groups == nullptr) return decode_in_order<N, false>(coded, sink, prefetcher);
  if (coded.code == Code::kInt4) return decode_reordered<N, Int4Decoder<N>>(coded, sink, prefetcher);
  decode_reordered<N, Int8Decoder<N>>(coded, sink, prefetcher);
}

// Codes are transposed almost for free as they are read, given a byte shuffle and groups that fill a cache line of the
// panel.
template <int N, class Sink>
void decode_transposed_into(const CodedBlocks& coded, Sink& sink, Prefetcher& prefetcher) {
  if constexpr (kHasLookup<N>) {
    if (coded.records.group_columns % kWordsInLine == 0 && coded.records.column_groups == nullptr)
      return decode_in_order<N, true>(coded, sink, prefetcher);
  }
  alignas(kCacheLine) Bf16 upright[kBlockElements];
  Prefetcher nothing;
  for (Index block = 0; block < coded.blocks.count; ++block) {
    PanelSink staging{upright};
    decode_into<N>(coded.some({block, block + 1}), staging, prefetcher);
    transpose_into<N>({reinterpret_cast<std::byte*>(upright), 0, sizeof(upright), 1}, sink, nothing);
  }
}

template <int N, class Sink>
KT_INLINE void pack_into(const CodedBlocks& weights, bool transposed, Sink& sink, Prefetcher& prefetcher) {
  if (weights.code == Code::kBf16) return transpose_into<N>(weights.blocks, sink, prefetcher);
  if (transposed) return decode_transposed_into<N>(weights, sink, prefetcher);
  decode_into<N>(weights, sink, prefetcher);
}

template <int N>
void pack_blocks(const CodedBlocks& weights, bool transposed, Bf16* panel, Prefetcher& prefetcher) {
  PanelSink sink{panel};
  pack_into<N>(weights, transposed, sink, prefetcher);
}

}  // namespace
}  // namespace kt::vector
