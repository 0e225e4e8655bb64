// Products in 16-bit integers. A tier names kLanes, kRows and kVectors as in multiply.h, and `Tier::dot(i, sum, a, b)`,
// which adds the products of pairs to a tile's 32-bit sum number i.
//
// Without VNNI a product takes a multiply and an add, and the adds get in the multipliers' way. Such a tier also names
// `kWinograd`, `products` and `dot_of_sums`, for Winograd's inner product (1968), which trades half of the multiplies
// for adds: a0 b0 + a2 b2 = (a0 + b2)(a2 + b0) - a0 a2 - b0 b2. The last two terms belong to a row and to a column
// alone, and a sum starts from them. It may wrap around on its way, and ends on the same integer.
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

#include "kernels/vector/decode.h"
#include "kernels/vector/multiply.h"
#include "kernels/vector/pack.h"

namespace kt::vector {
namespace {

constexpr float kLargestWeightCode = 4095;
constexpr float kLargestRowCode = 32767 - kLargestWeightCode;  // the two may be added
constexpr float kRowCodeSum = 524000;                          // with rounding, still below 2^31 / 4096

// The relative error that a tile's row may have, a little below that of rounding A to BF16. It is 0.025% on bell
// curves.
constexpr float kMostError = 0.0015F;

// With a lower median, a row's outliers make sums so large that an activation's kink sees even their small relative
// error.
constexpr float kLeastMedianCode = 16;  // of the values that are not zero

// Within these, no scale, scaled sum or square of one overflows or becomes denormal.
constexpr float kLeastMagnitude = 0x1p-48F;
constexpr float kGreatestMagnitude = 0x1p36F;

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kIntegerRounder = 12582912;

template <int N>
KT_INLINE Floats<N> magnitude_of(Floats<N> values) {
  return bits<Floats<N>>(bits<Words<N>>(values) & 0x7fffffff);
}

template <int N>
KT_INLINE float greatest_lane(Floats<N> values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    const auto lower = read<Floats<N / 2>>(&values);
    const auto upper = read<Floats<N / 2>>(reinterpret_cast<float*>(&values) + N / 2);
    return greatest_lane<N / 2>(lower > upper ? lower : upper);
  }
}

// Of values that are not negative. One lane mostly decides, and much sooner than the sum would.
template <int N>
KT_INLINE bool sum_reaches(Floats<N> values, float least) {
#ifdef __AVX2__
  if constexpr (N == 8) {
    if (_mm256_movemask_ps(bits<__m256>(values >= least)) != 0) [[likely]]
      return true;
  }
#endif
  return sum_lanes<N>(values) >= least;
}

template <class Tier>
constexpr bool kWinograd = requires { requires Tier::kWinograd; };

// From 2N floats that are integers plus kIntegerRounder: lane i has those of `low` and `high`.
template <int N>
KT_INLINE Words<N> pair_codes(Floats<N> low, Floats<N> high) {
  return bits<Words<N>>(
      shuffle<OddFromSecond<N>>(bits<Shorts<2 * N>>(low), bits<Shorts<2 * N>>(bits<Words<N>>(high) << 16)));
}

// The codes of 2N neighbours.
template <int N>
KT_INLINE Words<N> load_codes(const Bf16* from, Floats<N> inverse) {
  const auto [even, odd] = split<N>(read<Words<N>>(from));
  return pair_codes<N>(even * inverse + kIntegerRounder, odd * inverse + kIntegerRounder);
}

template <int N>
KT_INLINE Words<N> load_codes(const float* from, Floats<N> inverse) {
  return bits<Words<N>>(shuffle<EveryOther<0>>(bits<Shorts<2 * N>>(load<N>(from) * inverse + kIntegerRounder),
                                               bits<Shorts<2 * N>>(load<N>(from + N) * inverse + kIntegerRounder)));
}

template <int N>
KT_INLINE std::uint32_t sum_words(Words<N> words) {
  if constexpr (N == 1) {
    return words[0];
  } else {
    return sum_words<N / 2>(read<Words<N / 2>>(&words) +
                            read<Words<N / 2>>(reinterpret_cast<std::uint32_t*>(&words) + N / 2));
  }
}

// Whether most of the values that are not zero are below `least`.
template <int N, class T>
bool are_mostly_below(float least, const T* from, Index depth) {
  Ints<N> balance{};
  for (Index k = 0; k < depth; k += N) {
    const Floats<N> magnitude = magnitude_of<N>(load<N>(from + k));
    balance += 2 * (magnitude >= least) - (magnitude > 0);
  }
  return static_cast<std::int32_t>(sum_words<N>(bits<Words<N>>(balance))) > 0;
}

template <class Tier, class T>
KT_INLINE void pack_int16_row(const T* from, Index depth, Int16Row& to) {
  constexpr int N = Tier::kLanes;
  using Signed = typename VectorOf<std::int16_t, 2 * N>::Type;
  using Quads = typename VectorOf<std::uint64_t, N / 2>::Type;
  Floats<N> sums[2] = {};
  Floats<N> squares[2] = {};
  Floats<N> greatest[2] = {};
  for (Index k = 0; k < depth; k += 2 * N) {
    KT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Floats<N> magnitude = magnitude_of<N>(load<N>(from + k + Index{i} * N));
      sums[i] += magnitude;
      squares[i] += magnitude * magnitude;
      greatest[i] = greatest[i] > magnitude ? greatest[i] : magnitude;
    }
  }
  const float sum = sum_lanes<N>(sums[0] + sums[1]);
  if (!(sum >= kLeastMagnitude && sum <= kGreatestMagnitude)) {
    to = {.codes = {}, .scale = 0, .variance = sum == 0 ? 0 : __builtin_inff(), .start = 0};
    return;
  }
  const float by_greatest = greatest_lane<N>(greatest[0] > greatest[1] ? greatest[0] : greatest[1]) / kLargestRowCode;
  const float by_sum = sum / kRowCodeSum;
  const float scale = by_sum > by_greatest ? by_sum : by_greatest;
  const float inverse = 1 / scale;
  Words<N> crossed{};
  Signed large{};
  for (Index k = 0; k < depth; k += 2 * N) {
    const Words<N> codes = load_codes<N>(from + k, splat<Floats<N>>(inverse));
    write(to.codes + k, codes);
    const auto each = bits<Signed>(codes);
    large -= (each < 0 ? -each : each) > static_cast<std::int16_t>(kLeastMedianCode);
    if constexpr (kWinograd<Tier>) Tier::dot(0, crossed, codes, bits<Words<N>>(bits<Quads>(codes) >> 32));
  }
  const std::uint32_t counts = sum_words<N>(bits<Words<N>>(large));
  const bool is_coarse =
      2 * ((counts >> 16) + (counts & 0xffff)) < depth && are_mostly_below<N>(kLeastMedianCode * scale, from, depth);
  const float weights = static_cast<float>(depth) * (kLargestWeightCode * kLargestWeightCode / 4);
  to.scale = scale;
  to.variance = is_coarse ? __builtin_inff() : sum_lanes<N>(squares[0] + squares[1]) * inverse * inverse + weights;
  to.start = -sum_words<N>(crossed);
}

template <class Tier>
void pack_int16(Rows a, Index rows, Index depth, Int16Row* to) {
  with_type(a.type, [&]<class T>(T) KT_LAMBDA {
    for (Index row = 0; row < rows; ++row) {
      constexpr Index kRowsAhead = 2;
      const T* ahead = a.row<T>(lesser(row + kRowsAhead, rows - 1));
      for (Index k = 0; k < depth; k += kCacheLine / Index{sizeof(T)}) prefetch_to_l1(ahead + k);
      pack_int16_row<Tier>(a.row<T>(row), depth, to[row]);
    }
  });
}

// Each column's largest magnitude. BF16 magnitudes are ordered as integers, with Inf and NaN last.
template <int N>
KT_INLINE void find_greatest(const Bf16* panel, Index depth, float* greatest, Prefetcher& prefetcher) {
  using Signed = typename VectorOf<std::int16_t, 2 * N>::Type;
  constexpr int kVectors = kPanel / N;
  const auto larger = [](Signed a, Signed b) KT_LAMBDA { return a > b ? a : b; };
  Signed most[kVectors] = {};
  for (Index first = 0; first < depth / 2; first += kPanel / 2) {
    Pacer<kPanel / 2> pacer(prefetcher);
    _Pragma("GCC unroll 1") for (Index pair = first; pair < first + kPanel / 2; ++pair) {
      pacer.fetch();
      KT_UNROLL
      for (int v = 0; v < kVectors; ++v)
        most[v] = larger(most[v], read<Signed>(panel + pair * kPanelRow + 2 * N * v) & 0x7fff);
    }
  }
  KT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    write(greatest + v * N, bits<Words<N>>(larger(most[v], bits<Signed>(bits<Words<N>>(most[v]) << 16))) & 0xffff0000);
  }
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
  if constexpr (kWinograd<Tier>) start -= Tier::products(codes[0], codes[1]);
}

template <class Tier>
KT_INLINE void convert(const Bf16* panel, Index depth, const Floats<Tier::kLanes>* factors, Int16Panel<Tier>& to,
                       Prefetcher& prefetcher) {
  constexpr int kLanes = Tier::kLanes;
  Floats<kLanes> inverse[Tier::kVectors];
  Words<kLanes> starts[Tier::kVectors] = {};
  for (int v = 0; v < Tier::kVectors; ++v) inverse[v] = factors[v];
  for (Index first = 0; first < depth / 2; first += kPanel / 2) {
    Pacer<kPanel / 4> pacer(prefetcher);
    _Pragma("GCC unroll 1") for (Index pair = first; pair < first + kPanel / 2; pair += 2) {
      pacer.fetch();
      KT_UNROLL
      for (int v = 0; v < Tier::kVectors; ++v) {
        Words<kLanes> codes[2];
        KT_UNROLL
        for (int i = 0; i < 2; ++i)
          codes[i] = load_codes<kLanes>(panel + (pair + i) * kPanelRow + 2 * kLanes * v, inverse[v]);
        put_quad<Tier>(to.codes + pair, v, codes, starts[v]);
      }
    }
  }
  KT_UNROLL
  for (int v = 0; v < Tier::kVectors; ++v) to.starts[v] = starts[v];
}

// Adds four steps of the depth to a tile's sums.
template <class Tier, int R, int V, int N = Tier::kLanes>
KT_INLINE void multiply_quad(Words<N> (&sums)[R][V], const std::byte*& a, Index pair, const Words<N> (*b)[V]) {
  const auto codes = [&](int row, int i) KT_LAMBDA {
    return splat<Words<N>>(read<std::uint32_t>(a + row * sizeof(Int16Row) + 4 * (pair + i)));
  };
  if constexpr (kWinograd<Tier>) {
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
        if constexpr (kWinograd<Tier>) sums[r][v] = panel.starts[v] + rows[row + r].start;
      }
    }
    const auto* b = panel.codes;
    for (Index left = product.depth; left > 0; left -= kPanel) {
      Pacer<kPanel / 4> pacer(prefetcher);
      if (product.queue_pace > 0) product.queue->fetch(product.queue_pace);
      KT_UNROLL
      for (int line = 0; line < 2 * R; ++line)
        prefetch_to_l1(a + (kTilesAhead * R + line / 2) * sizeof(Int16Row) + line % 2 * kCacheLine);
      const auto* const end = b + kPanel / 2;
      do {
        KT_UNROLL
        for (int pair = 0; pair < kPairsAtOnce; pair += 2) {
          pacer.fetch();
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

// `convert(column, inverse, panel)` writes the codes of each tile's columns, whose scales are 1 / inverse.
template <class Tier, class Convert>
KT_INLINE void multiply_columns(const PanelProduct& product, const Int16Row* rows, const float* greatest,
                                std::uint8_t* missed, Prefetcher& prefetcher, const Convert& convert) {
  const Tiling tiling(product.rows, Tier::kRows);
  alignas(kCacheLine) Int16Panel<Tier> panel;
  for (Index column = 0; column < kPanel; column += Index{Tier::kVectors} * Tier::kLanes) {
    Floats<Tier::kLanes> inverse[Tier::kVectors];
    set_scales<Tier>(greatest + column, panel, inverse);
    convert(column, inverse, panel);
    tiling.for_each({0, tiling.count()}, [&](Tiles tiles) KT_LAMBDA {
      with_height<1, Tier::kRows>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
        multiply_int16_tiles<Tier, R>(product, rows, panel, column, tiles, missed, prefetcher);
      });
    });
  }
}

template <class Tier>
void multiply_int16(const PanelProduct& product, const Int16Row* rows, std::uint8_t* missed, Prefetcher& prefetcher) {
  alignas(kCacheLine) float greatest[kPanel];
  find_greatest<Tier::kLanes>(product.panel, product.depth, greatest, prefetcher);
  multiply_columns<Tier>(product, rows, greatest, missed, prefetcher,
                         [&](Index column, const auto* inverse, Int16Panel<Tier>& panel) KT_LAMBDA {
                           convert<Tier>(product.panel + 2 * column, product.depth, inverse, panel, prefetcher);
                         });
}

template <class Tier>
Index int16_passes(Index rows) {
  return 1 + (1 + ceil_div(rows, Tier::kRows)) * (kPanel / (Index{Tier::kVectors} * Tier::kLanes));
}

}  // namespace
}  // namespace kt::vector
