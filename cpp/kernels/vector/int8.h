// The register-tiled product of 8-bit integers. A tier is a Shape of multiply.h with:
//
//   kVnni                     whether it multiplies with vpdpbusd, and so takes the weights as unsigned
//   dot(i, sum, weights, a)   adds the products of each word's four bytes to a tile's sum number i
#pragma once

#include "kernels/vector/int8_panel.h"
#include "kernels/vector/int8_rows.h"
#include "kernels/vector/multiply.h"

namespace kt::vector {
namespace {

// Some columns of a product's c. It is a copy of what it needs, since a store to c could change the product itself.
class Int8Target {
 public:
  KT_INLINE Int8Target(const PanelProduct& product, const Int8Panel& panel, Index column)
      : c_(static_cast<float*>(product.c.data) + column),
        stride_(product.c.stride),
        fresh_rows_(product.accumulate ? 0 : product.rows),
        scales_(panel.scales + column) {
    opaque(c_, scales_);
  }

  KT_INLINE float* of(const Int8Row& row) const { return c_ + row.target * stride_; }

  // The sums of Int8Row number `index`. The fused operation is spelled out, or it might be fused for some heights only.
  template <int N, int V>
  KT_INLINE void add(int first_number, const Words<N> (&sums)[V], const Int8Row& row, Index index) const {
    alignas(kCacheLine) static constexpr float kZeros[kPanel] = {};
    float* c = of(row);
    const float* before = index < fresh_rows_ ? kZeros : c;
    opaque(c, before);
    const auto scale = splat<Floats<N>>(row.scale);
    KT_UNROLL
    for (int v = 0; v < V; ++v) {
      const Floats<N> scaled = to_floats<N>(sums[v]) * load<N>(scales_ + v * N);
      Floats<N> sum = load<N>(before + v * N);
      multiply_add(first_number + v, sum, scaled, scale);
      store(c + v * N, sum);
    }
  }

 private:
  float* c_;
  Index stride_;
  Index fresh_rows_;
  const float* scales_;
};

// Blocks of tiles are half a panel wide, or a whole one.
template <int N>
void add_int8_sums(const PanelProduct& product, const Int8Operands& operands, const Int8Sums& sums) {
  constexpr int V = kPanel / 2 / N;
  const auto [first, rows, columns] = sums;
  const Int8Row* const a = operands.a;
  for (Index column = columns.begin; column < columns.end; column += kPanel / 2) {
    const Int8Target target(product, operands.panel, column);
    const std::int32_t* from = first + column - columns.begin;
    for (Index row = rows.begin; row < rows.end; ++row, from += columns.size()) {
      Words<N> some[V];
      KT_UNROLL
      for (int v = 0; v < V; ++v) some[v] = read<Words<N>>(from + v * N);
      target.add<N>(0, some, a[row], row);
    }
  }
}

template <class Tier, int R>
[[gnu::noinline]] void multiply_int8_tiles(const PanelProduct& product, const Int8Operands& operands, Index column,
                                           Tiles tiles, Prefetcher& prefetcher) {
  constexpr int kLanes = Tier::kLanes;
  constexpr int V = Tier::kVectors;
  constexpr int kQuadsAtOnce = 4;
  // A tile as wide as the panel may be the only one, and then fetches half of the next weights.
  constexpr int kFetches = V * kLanes == kPanel ? 2 : 1;
  const Int8Target target(product, operands.panel, column);
  for (Index row = tiles.row; row < tiles.row + tiles.count * R; row += R) {
    const Int8Row* const rows = operands.a + row;
    Words<kLanes> sums[R][V];
    KT_UNROLL
    for (int r = 0; r < R; ++r) {
      const float* c = target.of(rows[r]);
      opaque(c);
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        if (v * kLanes % kWordsInLine == 0) prefetch_to_l1(c + v * kLanes);
        sums[r][v] = splat<Words<kLanes>>(Tier::kVnni ? static_cast<std::uint32_t>(rows[r].start) : 0);
      }
      prefetch_to_l1(&rows[R + r].scale);
    }
    const std::int8_t* a = rows->codes;
    const std::uint32_t* b = operands.panel.codes + column;
    for (Index left = product.depth; left > 0; left -= kPanel) {
      Pacer<kFetches * kPanel / 4> pacer(prefetcher);
      if (product.queue_pace > 0) product.queue->fetch(product.queue_pace);
      KT_UNROLL
      for (int r = R; r < 2 * R; ++r) prefetch_to_l1(a + r * sizeof(Int8Row));
      const std::uint32_t* const end = b + kInt8BlockWords;
      do {
        KT_UNROLL
        for (int quad = 0; quad < kQuadsAtOnce; ++quad) {
          KT_UNROLL
          for (int i = 0; i < kFetches; ++i) pacer.fetch();
          Words<kLanes> weights[V];
          KT_UNROLL
          for (int v = 0; v < V; ++v) weights[v] = read<Words<kLanes>>(b + quad * kPanel + v * kLanes);
          KT_UNROLL
          for (int r = 0; r < R; ++r) {
            const auto codes = splat<Words<kLanes>>(read<std::uint32_t>(a + r * sizeof(Int8Row) + 4 * quad));
            KT_UNROLL
            for (int v = 0; v < V; ++v) Tier::dot(r * V + v, sums[r][v], weights[v], codes);
          }
          opaque(a);
        }
        a += 4 * kQuadsAtOnce;
        b += kQuadsAtOnce * kPanel;
        opaque(b);
      } while (b != end);
    }
    KT_UNROLL
    for (int r = 0; r < R; ++r) target.add<kLanes>(r * V, sums[r], rows[r], row + r);
  }
}

template <class Tier>
void multiply_int8(const Int8Kernels& /*self*/, const PanelProduct& product, const Int8Operands& operands,
                   Prefetcher& prefetcher) {
  const Tiling tiling(operands.a->count, Tier::kRows);
  for (Index column = 0; column < kPanel; column += Index{Tier::kVectors} * Tier::kLanes) {
    tiling.for_each({0, tiling.count()}, [&](Tiles tiles) KT_LAMBDA {
      with_constant<1, Tier::kRows>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
        multiply_int8_tiles<Tier, R>(product, operands, column, tiles, prefetcher);
      });
    });
  }
}

template <class Tier>
Index int8_passes(Index rows) {
  return ceil_div(rows, Tier::kRows) * (kPanel / (Index{Tier::kVectors} * Tier::kLanes));
}

template <class Tier>
constexpr Int8Kernels make_int8_table() {
  return {.pays = Tier::kVnni,
          .unsigned_weights = Tier::kVnni,
          .quantise = quantise_rows<Tier::kLanes>,
          .pack = pack_int8<Tier::kLanes>,
          .multiply = multiply_int8<Tier>,
          .add_sums = add_int8_sums<Tier::kLanes>,
          .passes = int8_passes<Tier>};
}

}  // namespace
}  // namespace kt::vector
