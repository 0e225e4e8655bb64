// Products in 16-bit integers. A tier is a Shape of multiply.h with a `Tier::dot(i, sum, a, b)`,
// which adds the products of pairs to a tile's 32-bit sum number i.
//
// Winograd's inner product (1968) trades half of the multiplies for adds, which more of a core's pipes can do:
// a0 b0 + a2 b2 = (a0 + b2)(a2 + b0) - a0 a2 - b0 b2. The last two terms belong to a row and to a column alone, and a
// sum starts from them. It may wrap around on its way, and ends on the same integer. A tier that gains by it also
// names `takes_sums(i)`, which says whether sum number i goes that way, and `plus_products`, a `dot` outside a tile.
// With `kOrdersItself`, its `dot_of_sums` does that for a column of the tile, in an order of its own.
//
// A column of the panel is scaled by its largest magnitude, and a row of A by the sum of its magnitudes. A sum of
// products is at most the one times the other, so it cannot overflow, and a row with outliers keeps more of its bits
// than it would under a bound on each code.
//
// Rounding to codes adds a variance of (|a|^2 + |b|^2) / 12 to the sum of a row's and a column's codes. The row's
// part is always at least a sixth of the column's, so the column's codes are not measured, but taken to be half of
// the largest. Each tile compares that variance with the sums that it got, and leaves out a row whose sums are too
// small to be precise. So it is the products that count, and not the range of either side: moderate outliers do no harm
// unless the other side cancels them.
#pragma once

#include "kernels/vector/int16_rows.h"

namespace kt::vector {
namespace {

// The relative error that a tile's row may have, a little below that of rounding A to BF16. It is 0.025% on bell
// curves.
constexpr float kMostError = 0.0015F;

// Of values that are not negative. One lane mostly decides, and much sooner than the sum would.
template <int N>
KT_INLINE bool sum_reaches(Floats<N> values, float least) {
#ifdef __AVX512F__
  if constexpr (N == 16) {
    if (_mm512_cmp_ps_mask(values, splat<Floats<N>>(least), _CMP_GE_OQ) != 0) [[likely]]
      return true;
  }
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    if (_mm256_movemask_ps(bits<__m256>(values >= least)) != 0) [[likely]]
      return true;
  }
#endif
  return sum_lanes<N>(values) >= least;
}

template <class Tier>
constexpr bool kOrdersItself = requires { requires Tier::kOrdersItself; };

// Whether a tile's sum goes by Winograd's inner product.
template <class Tier>
KT_INLINE constexpr bool takes_sums([[maybe_unused]] int number) {
  if constexpr (kWinograd<Tier>) return Tier::takes_sums(number);
  return false;
}

// The prefetches for every four steps of the depth. A tile that is as wide as the panel makes so few passes over it
// that one would leave out lines.
template <class Tier>
constexpr int kFetches = Tier::kVectors * Tier::kLanes == kPanel ? 2 : 1;

// Each column's largest magnitude. BF16 magnitudes are ordered as integers, with Inf and NaN last.
template <int N>
class Greatest {
 public:
  KT_INLINE void add(Words<N> pairs) { most_ = larger(most_, bits<SignedShorts<2 * N>>(pairs) & 0x7fff); }

  KT_INLINE void write_to(float* to) const {
    write(to, bits<Words<N>>(larger(most_, bits<SignedShorts<2 * N>>(bits<Words<N>>(most_) << 16))) & 0xffff0000);
  }

 private:
  SignedShorts<2 * N> most_{};
};

template <int N>
KT_INLINE void find_greatest(const Bf16* panel, Index depth, float* greatest, Prefetcher& prefetcher) {
  constexpr int kVectors = kPanel / N;
  Greatest<N> most[kVectors];
  for (Index first = 0; first < depth / 2; first += kPanel / 2) {
    Pacer<kPanel / 2> pacer(prefetcher);
    _Pragma("GCC unroll 1") for (Index pair = first; pair < first + kPanel / 2; ++pair) {
      pacer.fetch();
      KT_UNROLL
      for (int v = 0; v < kVectors; ++v) most[v].add(read<Words<N>>(panel + pair * kPanelRow + 2 * N * v));
    }
  }
  KT_UNROLL
  for (int v = 0; v < kVectors; ++v) most[v].write_to(greatest + v * N);
}

// The columns of one tile, as codes. It stays in L1 while the rows pass.
template <class Tier>
struct Int16Panel {
  Words<Tier::kLanes> codes[kInt16Depth / 2][Tier::kVectors];
  Words<Tier::kLanes> starts[Tier::kVectors];  // of their sums
  Floats<Tier::kLanes> scales[Tier::kVectors];
  // What a row's squared sums must reach, over its variance. NaN if the codes cannot hold a column, which even a row of
  // zeros then misses.
  float least;
};

// Sets the scales for columns whose magnitudes are at most `greatest`.
template <class Tier>
KT_INLINE void set_scales(const float* greatest, Int16Panel<Tier>& to, Floats<Tier::kLanes>* inverse) {
  constexpr int kLanes = Tier::kLanes;
  using V = Floats<kLanes>;
  V squared_scales{};
  KT_UNROLL
  for (int v = 0; v < Tier::kVectors; ++v) {
    const V most = load<kLanes>(greatest + v * kLanes);
    const auto is_zero = bits<Ints<kLanes>>(most) == 0;
    const auto in_range = (most >= kLeastMagnitude) & (most <= kGreatestMagnitude);
    to.scales[v] = most / kLargestWeightCode;
    to.starts[v] = Words<kLanes>{};
    inverse[v] = kLargestWeightCode / (in_range ? most : splat<V>(1.0F));
    squared_scales += in_range | is_zero ? to.scales[v] * to.scales[v] : splat<V>(__builtin_nanf(""));
  }
  to.least = sum_lanes<kLanes>(squared_scales) / (12 * kMostError * kMostError);
}

// Writes four steps of vector v of the columns, and takes their part from the start of its sums.
template <class Tier, int N = Tier::kLanes>
KT_INLINE void put_quad(Words<N> (*to)[Tier::kVectors], int v, const Words<N> (&codes)[2], Words<N>& start) {
  to[0][v] = codes[0];
  to[1][v] = codes[1];
  if constexpr (kWinograd<Tier>) start = Tier::plus_products(start, codes[0], codes[1]);
}

// `PairRow` elements lead from one pair of the depth to the next. The weights may lie where their codes go.
template <class Tier, Index PairRow>
KT_INLINE void convert(const Bf16* panel, Index depth, const float* greatest, Int16Panel<Tier>& to,
                       Prefetcher& prefetcher) {
  constexpr int kLanes = Tier::kLanes;
  Floats<kLanes> inverse[Tier::kVectors];
  Words<kLanes> starts[Tier::kVectors] = {};
  set_scales<Tier>(greatest, to, inverse);
  for (Index first = 0; first < depth / 2; first += kPanel / 2) {
    Pacer<kPanel / 4 * kFetches<Tier>> pacer(prefetcher);
    _Pragma("GCC unroll 1") for (Index pair = first; pair < first + kPanel / 2; pair += 2) {
      pacer.fetch(kFetches<Tier>);
      KT_UNROLL
      for (int v = 0; v < Tier::kVectors; ++v) {
        Words<kLanes> codes[2];
        KT_UNROLL
        for (int i = 0; i < 2; ++i)
          codes[i] = load_codes<kLanes>(panel + (pair + i) * PairRow + 2 * kLanes * v, inverse[v]);
        put_quad<Tier>(to.codes + pair, v, codes, starts[v]);
      }
    }
  }
  KT_UNROLL
  for (int v = 0; v < Tier::kVectors; ++v) to.starts[v] = starts[v];
}

template <int N>
KT_INLINE Words<N> add_shorts(Words<N> a, Words<N> b) {
  return bits<Words<N>>(bits<Shorts<2 * N>>(a) + bits<Shorts<2 * N>>(b));
}

// Adds four steps of the depth to a tile's sums.
template <class Tier, int R, int V, int N = Tier::kLanes>
KT_INLINE void multiply_quad(Words<N> (&sums)[R][V], const std::byte*& a, Index pair, const Words<N> (*b)[V]) {
  const auto codes = [&](int row, int i) KT_LAMBDA {
    return splat<Words<N>>(read<std::uint32_t>(a + row * sizeof(Int16Row) + 4 * (pair + i)));
  };
  if constexpr (kWinograd<Tier> && !kOrdersItself<Tier>) {
    Words<N> weights[2][V];
    KT_UNROLL
    for (int i = 0; i < 2 * V; ++i) weights[i / V][i % V] = b[pair + i / V][i % V];
    KT_UNROLL
    for (int r = 0; r < R; ++r) {
      const Words<N> first = codes(r, 0);
      const Words<N> second = codes(r, 1);
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        if (takes_sums<Tier>(r * V + v)) {
          Tier::dot(r * V + v, sums[r][v], add_shorts<N>(first, weights[1][v]), add_shorts<N>(second, weights[0][v]));
        } else {
          Tier::dot(r * V + v, sums[r][v], first, weights[0][v]);
        }
      }
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        if (!takes_sums<Tier>(r * V + v)) Tier::dot(r * V + v, sums[r][v], second, weights[1][v]);
      }
    }
    opaque(a);
  } else if constexpr (kWinograd<Tier>) {
    Words<N> rows[R][2];
    KT_UNROLL
    for (int i = 0; i < 2 * R; ++i) rows[i / 2][i % 2] = codes(i / 2, i % 2);
    KT_UNROLL
    for (int v = 0; v < V; ++v) Tier::dot_of_sums(sums, v, rows, b[pair][v], b[pair + 1][v]);
    opaque(a);
  } else {
    KT_UNROLL
    for (int i = 0; i < 2; ++i) {
      Words<N> weights[V];
      KT_UNROLL
      for (int v = 0; v < V; ++v) weights[v] = b[pair + i][v];
      KT_UNROLL
      for (int r = 0; r < R; ++r) {
        const Words<N> both = codes(r, i);
        KT_UNROLL
        for (int v = 0; v < V; ++v) Tier::dot(r * V + v, sums[r][v], both, weights[v]);
      }
      opaque(a);
    }
  }
}

template <class Tier, int R>
[[gnu::noinline]] void multiply_int16_tiles(const PanelProduct& product, const Int16Row* rows,
                                            const Int16Panel<Tier>& panel, Index column, Tiles tiles,
                                            std::uint8_t* missed, Prefetcher& prefetcher) {
  constexpr int kLanes = Tier::kLanes;
  constexpr int V = Tier::kVectors;
  constexpr int kPairsAtOnce = R > 2 ? 4 : 8;
  constexpr Index kTilesAhead = R > 2 ? 1 : 2;
  const Index stride = product.c.stride;
  float* c = product.c.row<float>(tiles.row) + column;
  for (Index row = tiles.row; row < tiles.row + tiles.count * R; row += R) {
    const auto* a = reinterpret_cast<const std::byte*>(rows[row].codes);
    Words<kLanes> sums[R][V] = {};
    KT_UNROLL
    for (int r = 0; r < R; ++r) {
      prefetch_to_l1(a + (kTilesAhead * R + r) * sizeof(Int16Row) + sizeof(Int16Row::codes));
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        if (v * kLanes % kWidthMultiple == 0) prefetch_to_l1(c + r * stride + v * kLanes);
        if (takes_sums<Tier>(r * V + v)) sums[r][v] = rows[row + r].start - panel.starts[v];
      }
    }
    const auto* b = panel.codes;
    for (Index left = product.depth; left > 0; left -= kPanel) {
      Pacer<kPanel / 4 * kFetches<Tier>> pacer(prefetcher);
      if (product.queue_pace > 0) product.queue->fetch(product.queue_pace);
      KT_UNROLL
      for (int line = 0; line < 2 * R; ++line)
        prefetch_to_l1(a + (kTilesAhead * R + line / 2) * sizeof(Int16Row) + line % 2 * kCacheLine);
      const auto* const end = b + kPanel / 2;
      do {
        KT_UNROLL
        for (int pair = 0; pair < kPairsAtOnce; pair += 2) {
          pacer.fetch(kFetches<Tier>);
          multiply_quad<Tier>(sums, a, pair, b);
        }
        a += 4 * kPairsAtOnce;
        b += kPairsAtOnce;
        opaque(b);
      } while (b != end);
    }
    // The fused operations are spelled out, or the compiler would fuse them for some heights only.
    const bool accumulate = product.accumulate;
    KT_UNROLL
    for (int r = 0; r < R; ++r, c += stride) {
      const Int16Row& of = rows[row + r];
      Floats<kLanes> scaled[V];
      Floats<kLanes> squares{};
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        scaled[v] = to_floats<kLanes>(sums[r][v]) * panel.scales[v];
        multiply_add(r * V, squares, scaled[v], scaled[v]);
      }
      if (!sum_reaches<kLanes>(squares, panel.least * of.variance)) [[unlikely]] {
        missed[row + r] |= ((1U << V * kLanes / kWidthMultiple) - 1) << column / kWidthMultiple;
        if (!accumulate) __builtin_memset(c, 0, sizeof(scaled));
      } else if (const auto scale = splat<Floats<kLanes>>(of.scale); accumulate) {
        KT_UNROLL
        for (int v = 0; v < V; ++v) {
          Floats<kLanes> sum = load<kLanes>(c + v * kLanes);
          multiply_add(r * V + v, sum, scaled[v], scale);
          store(c + v * kLanes, sum);
        }
      } else {
        KT_UNROLL
        for (int v = 0; v < V; ++v) store(c + v * kLanes, scaled[v] * scale);
      }
    }
  }
}

// `convert(column, panel)` writes the codes and the scales of each tile's columns.
template <class Tier, class Convert>
KT_INLINE void multiply_columns(const PanelProduct& product, const Int16Row* rows, std::uint8_t* missed,
                                Prefetcher& prefetcher, const Convert& convert) {
  const Tiling tiling(product.rows, Tier::kRows);
  alignas(kCacheLine) Int16Panel<Tier> panel;
  for (Index column = 0; column < kPanel; column += Index{Tier::kVectors} * Tier::kLanes) {
    convert(column, panel);
    tiling.for_each({0, tiling.count()}, [&](Tiles tiles) KT_LAMBDA {
      with_constant<1, Tier::kRows>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
        multiply_int16_tiles<Tier, R>(product, rows, panel, column, tiles, missed, prefetcher);
      });
    });
  }
}

template <class Tier>
void multiply_int16(const PanelProduct& product, const Int16Row* rows, std::uint8_t* missed, Prefetcher& prefetcher) {
  alignas(kCacheLine) float greatest[kPanel];
  find_greatest<Tier::kLanes>(product.panel, product.depth, greatest, prefetcher);
  multiply_columns<Tier>(product, rows, missed, prefetcher, [&](Index column, Int16Panel<Tier>& panel) KT_LAMBDA {
    convert<Tier, kPanelRow>(product.panel + 2 * column, product.depth, greatest + column, panel, prefetcher);
  });
}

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
    Pacer<kAcross * kPanel / 2 / kPairsAtOnce * 2 * kFetches<Tier>> pacer(prefetcher);
    for (Index block = first; block < lesser(first + kAcross, blocks.count); ++block) {
      const Bf16* from = blocks.at<Bf16>(block) + column / 2 * kPanelRow;
      _Pragma("GCC unroll 2") for (Index pair = 0; pair < kPanel / 2; pair += kPairsAtOnce, to += kPairsAtOnce) {
        pacer.fetch(2 * kFetches<Tier>);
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

// BF16 blocks become the codes of their transposes without leaving L1. A whole panel is as large as Zen 4's L1, so each
// pass over one waits for L2. Here a tile's columns are transposed to where their codes will be, measured on the way,
// and then converted in place.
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

template <class Tier>
Index int16_passes(Index rows) {
  return 1 + (1 + ceil_div(rows, Tier::kRows)) * (kPanel / (Index{Tier::kVectors} * Tier::kLanes));
}

}  // namespace
}  // namespace kt::vector
