// Products in 16-bit integers. A tier names kLanes, kRows and kVectors as in multiply.h, and `Tier::dot(i, sum, a, b)`,
// which adds the products of pairs to a tile's 32-bit sum number i.
//
// A column of the panel is scaled by its largest magnitude, and a row of A by the sum of its magnitudes. A sum of
// products is at most the one times the other, so it cannot overflow, and a row with outliers keeps more of its bits
// than it would under a bound on each code.
//
// Rounding to codes adds a variance of (|a|^2 + |b|^2) / 12 to the sum of a row's and a column's codes. Each tile
// compares that with the sums that it got, and leaves out a row whose sums are too small to be precise. So it is the
// products that count, and not the range of either side: moderate outliers do no harm unless the other side cancels
// them.
#pragma once

#include "kernels/vector/decode.h"
#include "kernels/vector/multiply.h"

namespace kt::vector {
namespace {

constexpr float kLargestWeightCode = 4095;
constexpr float kLargestRowCode = 32767;
constexpr float kRowCodeSum = 524000;  // with rounding, still below 2^31 / 4096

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

template <int N, class T>
KT_INLINE void pack_int16_row(const T* from, Index depth, Int16Row& to) {
  Floats<N> sums[2] = {};
  Floats<N> squares[2] = {};
  Floats<N> greatest[2] = {};
  for (Index k = 0; k < depth; k += 2 * N) {
    KT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Floats<N> magnitude = magnitude_of<N>(load<N>(from + k + i * N));
      sums[i] += magnitude;
      squares[i] += magnitude * magnitude;
      greatest[i] = greatest[i] > magnitude ? greatest[i] : magnitude;
    }
  }
  const float sum = sum_lanes<N>(sums[0] + sums[1]);
  if (!(sum >= kLeastMagnitude && sum <= kGreatestMagnitude)) {
    to = {.codes = {}, .scale = 0, .energy = sum == 0 ? 0 : __builtin_inff()};
    return;
  }
  const float by_greatest = greatest_lane<N>(greatest[0] > greatest[1] ? greatest[0] : greatest[1]) / kLargestRowCode;
  const float by_sum = sum / kRowCodeSum;
  to.scale = by_sum > by_greatest ? by_sum : by_greatest;
  const float inverse = 1 / to.scale;
  to.energy = sum_lanes<N>(squares[0] + squares[1]) * inverse * inverse;
  Ints<N> balance{};
  for (Index k = 0; k < depth; k += N) {
    const Floats<N> values = load<N>(from + k);
    const Floats<N> magnitude = magnitude_of<N>(values);
    balance += 2 * (magnitude >= kLeastMedianCode * to.scale) - (magnitude > 0);
    write(to.codes + k, narrow<N>(bits<Words<N>>(values * inverse + kIntegerRounder) & 0xffff));
  }
  if (sum_lanes<N>(to_floats<N>(bits<Words<N>>(balance))) > 0) to.energy = __builtin_inff();
}

template <int N>
void pack_int16(Rows a, Index rows, Index depth, Int16Row* to) {
  with_type(a.type, [&]<class T>(T) KT_LAMBDA {
    for (Index row = 0; row < rows; ++row) pack_int16_row<N>(a.row<T>(row), depth, to[row]);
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
  Floats<Tier::kLanes> scales[Tier::kVectors];
  float squared_scales;  // their sum
  float energy;          // the sum of the weights' squares; not finite if the codes cannot hold a column
};

template <class Tier>
KT_INLINE void convert(const Bf16* panel, Index depth, const float* greatest, Int16Panel<Tier>& to,
                       Prefetcher& prefetcher) {
  constexpr int kLanes = Tier::kLanes;
  using V = Floats<kLanes>;
  V inverse[Tier::kVectors];
  V squared_scales{};
  V energy{};
  KT_UNROLL
  for (int v = 0; v < Tier::kVectors; ++v) {
    const V most = load<kLanes>(greatest + v * kLanes);
    const auto is_zero = bits<Ints<kLanes>>(most) == 0;
    const auto in_range = (most >= kLeastMagnitude) & (most <= kGreatestMagnitude);
    to.scales[v] = most / kLargestWeightCode;
    inverse[v] = kLargestWeightCode / (in_range ? most : splat<V>(1.0F));
    squared_scales += to.scales[v] * to.scales[v];
    energy += in_range | is_zero ? V{} : splat<V>(__builtin_inff());
  }
  Words<kLanes> squares[Tier::kVectors] = {};
  for (Index first = 0; first < depth / 2; first += kPanel / 2) {
    Pacer<kPanel / 2> pacer(prefetcher);
    _Pragma("GCC unroll 2") for (Index pair = first; pair < first + kPanel / 2; ++pair) {
      pacer.fetch();
      KT_UNROLL
      for (int v = 0; v < Tier::kVectors; ++v) {
        const auto [even, odd] = split<kLanes>(read<Words<kLanes>>(panel + pair * kPanelRow + 2 * kLanes * v));
        const auto low = bits<Shorts<2 * kLanes>>(even * inverse[v] + kIntegerRounder);
        const auto high = bits<Shorts<2 * kLanes>>(bits<Words<kLanes>>(odd * inverse[v] + kIntegerRounder) << 16);
        const auto codes = to.codes[pair][v] = bits<Words<kLanes>>(shuffle<OddFromSecond<kLanes>>(low, high));
        Tier::dot(v, squares[v], codes, codes);
      }
    }
  }
  KT_UNROLL
  for (int v = 0; v < Tier::kVectors; ++v)
    energy += 2 * to_floats<kLanes>(squares[v] >> 1) * to.scales[v] * to.scales[v];
  to.squared_scales = sum_lanes<kLanes>(squared_scales);
  to.energy = sum_lanes<kLanes>(energy);
}

// A row of zeros is exact, but must still get the NaN of a column that is not finite.
template <class Tier>
KT_INLINE bool is_precise(float squared_sums, const Int16Row& row, const Int16Panel<Tier>& panel) {
  if (row.energy == 0) return panel.energy < __builtin_inff();
  const float variance = __builtin_fmaf(panel.squared_scales, row.energy, panel.energy);
  return variance < __builtin_inff() && squared_sums * (12 * kMostError * kMostError) >= variance;
}

template <class Tier, int R>
[[gnu::noinline]] void multiply_int16_tiles(const PanelProduct& product, const Int16Row* rows,
                                            const Int16Panel<Tier>& panel, Index column, Tiles tiles,
                                            std::uint8_t* missed, Prefetcher& prefetcher) {
  constexpr int kLanes = Tier::kLanes;
  constexpr int V = Tier::kVectors;
  constexpr int kPairsAtOnce = 4;
  for (Index row = tiles.row; row < tiles.row + tiles.count * R; row += R) {
    Words<kLanes> sums[R][V] = {};
    const auto* a = reinterpret_cast<const std::byte*>(rows[row].codes);
    const auto* b = panel.codes;
    for (Index left = product.depth; left > 0; left -= kPanel) {
      Pacer<kPanel / 2> pacer(prefetcher);
      if (product.queue_pace > 0) product.queue->fetch(product.queue_pace);
      const auto* const end = b + kPanel / 2;
      do {
        KT_UNROLL
        for (int pair = 0; pair < kPairsAtOnce; ++pair) {
          pacer.fetch();
          Words<kLanes> weights[V];
          KT_UNROLL
          for (int v = 0; v < V; ++v) weights[v] = b[pair][v];
          KT_UNROLL
          for (int r = 0; r < R; ++r) {
            const auto codes = splat<Words<kLanes>>(read<std::uint32_t>(a + r * sizeof(Int16Row) + 4 * pair));
            KT_UNROLL
            for (int v = 0; v < V; ++v) Tier::dot(r * V + v, sums[r][v], codes, weights[v]);
          }
          opaque(a);
        }
        a += 4 * kPairsAtOnce;
        b += kPairsAtOnce;
        opaque(b);
      } while (b != end);
    }
    // The fused operations are spelled out, or the compiler would fuse them for some heights only.
    float* c = product.c.row<float>(row) + column;
    const Index stride = product.c.stride;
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
      const bool precise = is_precise(sum_lanes<kLanes>(squares), of, panel);
      if (!precise) missed[row + r] |= ((1U << V * kLanes / kWidthMultiple) - 1) << column / kWidthMultiple;
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        Floats<kLanes> sum = accumulate ? load<kLanes>(c + v * kLanes) : Floats<kLanes>{};
        if (precise) multiply_add(r * V + v, sum, scaled[v], splat<Floats<kLanes>>(of.scale));
        store(c + v * kLanes, sum);
      }
    }
  }
}

template <class Tier>
void multiply_int16(const PanelProduct& product, const Int16Row* rows, std::uint8_t* missed, Prefetcher& prefetcher) {
  alignas(kCacheLine) float greatest[kPanel];
  find_greatest<Tier::kLanes>(product.panel, product.depth, greatest, prefetcher);
  const Tiling tiling(product.rows, Tier::kRows);
  alignas(kCacheLine) Int16Panel<Tier> panel;
  for (Index column = 0; column < kPanel; column += Index{Tier::kVectors} * Tier::kLanes) {
    convert<Tier>(product.panel + 2 * column, product.depth, greatest + column, panel, prefetcher);
    tiling.for_each({0, tiling.count()}, [&](Tiles tiles) KT_LAMBDA {
      with_height<1, Tier::kRows>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
        multiply_int16_tiles<Tier, R>(product, rows, panel, column, tiles, missed, prefetcher);
      });
    });
  }
}

template <class Tier>
Index int16_passes(Index rows) {
  return 1 + (1 + ceil_div(rows, Tier::kRows)) * (kPanel / (Index{Tier::kVectors} * Tier::kLanes));
}

template <class Tier>
constexpr Int16Kernels make_int16_table() {
  return {pack_int16<Tier::kLanes>, multiply_int16<Tier>, int16_passes<Tier>};
}

}  // namespace
}  // namespace kt::vector
