// Writing a panel of either type. In both, two steps of the depth take kPanelRow elements.
#pragma once

#include "kernels/table.h"
#include "kernels/vector/simd.h"

namespace kt::vector {
namespace {

constexpr Index kPanelRow = 2 * kPanel;

// Elements from one column of a panel to the next.
template <class T>
constexpr Index kColumnStep = std::is_same_v<T, Bf16> ? 2 : 1;

// Two steps of the depth, with a lane for each column.
template <int N>
struct Pair {
  Floats<N> even;
  Floats<N> odd;
};

template <int N>
KT_INLINE Pair<N> split(Words<N> pairs) {
  return {bits<Floats<N>>(pairs << 16), bits<Floats<N>>(pairs & 0xffff0000)};
}

#ifdef __AVX512BF16__
KT_INLINE Words<16> convert_to_pairs(Floats<16> even, Floats<16> odd) {
  const auto even_then_odd = bits<Shorts<32>>(_mm512_cvtne2ps_pbh(odd, even));
  return bits<Words<16>>(shuffle<zipped<16, false>>(even_then_odd, even_then_odd));
}
#endif

template <int N>
KT_INLINE void put(float* to, const Pair<N>& pair) {
  write(to, pair.even);
  write(to + kPanel, pair.odd);
}

// These take a vector of BF16 pairs.
template <int N>
KT_INLINE void put(Bf16* to, Words<N> pairs) {
  write(to, pairs);
}

template <int N>
KT_INLINE void put(float* to, Words<N> pairs) {
  put<N>(to, split<N>(pairs));
}

// Kernels write blocks to a sink: each goes to `block()`, and `next()` follows it. This one keeps them, as a panel.
struct PanelSink {
  using Element = Bf16;

  Bf16* panel;

  KT_INLINE Bf16* block() const { return panel; }
  KT_INLINE void next() { panel += kBlockElements; }
};

// BF16 values in the low halves of words.
template <int N>
KT_INLINE Words<N> load_bf16_bits(const Bf16* from) {
  return widen<N>(read<Shorts<N>>(from));
}

template <int N>
KT_INLINE Words<N> load_bf16_bits(const float* from) {
  return round_to_bf16<N>(load<N>(from));
}

// 2N neighbours, two to a word.
template <int N>
KT_INLINE Words<N> load_pairs(const Bf16* from) {
  return read<Words<N>>(from);
}

template <int N>
KT_INLINE Words<N> load_pairs(const float* from) {
  const Words<N> first = load_bf16_bits<N>(from);
  const Words<N> second = load_bf16_bits<N>(from + N);
  if constexpr (N == 1) {
    return first | second << 16;
  } else {
    return shuffle<every_other<0>>(first, second) | shuffle<every_other<1>>(first, second) << 16;
  }
}

KT_INLINE Bf16* pair_at(const Packing& packing, Index pair, Index column) {
  return packing.panel + 2 * (pair * packing.padded_width + column);
}

KT_INLINE void zero_padding(const Packing& packing) {
  const Index first_pair = packing.width < packing.padded_width ? 0 : (packing.depth + 1) / 2;
  const Index pairs = packing.padded_depth / 2 - first_pair;
  if (pairs > 0) __builtin_memset(pair_at(packing, first_pair, 0), 0, pairs * packing.padded_width * 2 * sizeof(Bf16));
}

template <int N>
void pack_rows(const Packing& arguments) {
  const Packing packing = arguments;  // a copy, which the stores cannot alias
  zero_padding(packing);
  with_type(packing.source.type, [&]<class T>(T) KT_LAMBDA {
    for (Index step = 0; step < packing.depth; step += 2) {
      const T* even = packing.source.row<T>(step);
      const T* odd = step + 1 < packing.depth ? packing.source.row<T>(step + 1) : nullptr;
      Bf16* to = pair_at(packing, step / 2, 0);
      Range rest{0, packing.width};
      const auto zip = [&]<int L>(Lanes<L>) KT_LAMBDA {
        for (; rest.size() >= 2 * L; rest.begin += 2 * L) {
          const auto low = read<Shorts<2 * L>>(even + rest.begin);
          const auto high = read<Shorts<2 * L>>(odd + rest.begin);
          write(to + 2 * rest.begin, shuffle<zipped<2 * L, false>>(low, high));
          write(to + 2 * (rest.begin + L), shuffle<zipped<2 * L, true>>(low, high));
        }
      };
      if (std::is_same_v<T, Bf16> && odd != nullptr) {
        zip(Lanes<N>());
        if constexpr (N > 8) zip(Lanes<8>());
      }
      cover<N>(rest, [=]<int L>(Lanes<L>, Index column) KT_LAMBDA {
        const Words<L> low = load_bf16_bits<L>(even + column);
        write(to + 2 * column, odd != nullptr ? low | load_bf16_bits<L>(odd + column) << 16 : low);
      });
    }
  });
}

template <int N>
void pack_columns(const Packing& packing) {
  zero_padding(packing);
  with_type(packing.source.type, [&]<class T>(T) KT_LAMBDA {
    const Index pairs = packing.depth / 2;
    cover_squares<N>({0, packing.width}, {0, pairs}, [&]<int L>(Lanes<L>, Index column, Index pair) KT_LAMBDA {
      Words<L> square[L];
      KT_UNROLL
      for (int i = 0; i < L; ++i) square[i] = load_pairs<L>(packing.source.row<T>(column + i) + 2 * pair);
      transpose_square(square);
      Bf16* to = pair_at(packing, pair, column);
      const Index stride = 2 * packing.padded_width;
      KT_UNROLL
      for (int i = 0; i < L; ++i) write(to + i * stride, square[i]);
    });
    if (packing.depth % 2 == 0) return;
    for (Index column = 0; column < packing.width; ++column) {
      write(pair_at(packing, pairs, column), load_bf16_bits<1>(packing.source.row<T>(column) + 2 * pairs));
    }
  });
}

}  // namespace
}  // namespace kt::vector
