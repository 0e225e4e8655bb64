// The register-tiled product. A tier names its shape and its arithmetic:
//
//   kLanes            floats in a vector
//   kRows, kVectors   the largest tile
//   Operand           float: weights are widened in registers. Bf16: `Tier::dot(sum, a, b)` multiplies pairs.
#pragma once

#include "base/pages.h"
#include "kernels/table.h"
#include "kernels/vector/simd.h"

namespace kt::vector {
namespace {

// Hides a value's origin from the optimiser, which then keeps it in one register instead of deriving several from it.
template <class T>
KT_INLINE void opaque(T& value) {
  asm volatile("" : "+r"(value));
}

// In assembly on x86, which keeps each sum in its register and the products in order. Left alone, GCC spills.
template <class V>
KT_INLINE void multiply_add(V& sum, V a, V b) {
#ifdef __FMA__
#ifdef __AVX512F__
  constexpr bool kNative = true;
#else
  constexpr bool kNative = sizeof(V) <= 32;
#endif
  if constexpr (kNative) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  sum += a * b;
}

// Adds steps `k` and `k + 1` of the depth to the sums.
template <class Tier, int R, int V>
KT_INLINE void multiply_pair(Floats<Tier::kLanes> (&sums)[R][V], const typename Tier::Operand* const (&a)[R], Index k,
                             const Bf16*& b) {
  constexpr Index kLanes = Tier::kLanes;
  using Pairs = Words<kLanes>;
  if constexpr (std::is_same_v<typename Tier::Operand, Bf16>) {
    Pairs weights[V];
    KT_UNROLL
    for (int v = 0; v < V; ++v) weights[v] = read<Pairs>(b + 2 * kLanes * v);
    KT_UNROLL
    for (int r = 0; r < R; ++r) {
      const auto pair = splat<Pairs>(read<std::uint32_t>(a[r] + k));
      KT_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = Tier::dot(sums[r][v], pair, weights[v]);
    }
  } else {
    KT_UNROLL
    for (int half = 0; half < 2; ++half) {
      opaque(b);  // loading the pairs again is free; keeping them would spill a sum
      Floats<kLanes> weights[V];
      KT_UNROLL
      for (int v = 0; v < V; ++v) {
        const auto pairs = read<Pairs>(b + 2 * kLanes * v);
        weights[v] = bits<Floats<kLanes>>(half == 0 ? pairs << 16 : pairs & 0xffff0000);
      }
      KT_UNROLL
      for (int r = 0; r < R; ++r) {
        const auto value = splat<Floats<kLanes>>((a[r] + k)[half]);
        if constexpr (V == 1) {
          sums[r][0] += value * weights[0];  // used once, so AVX-512 can fold the broadcast into the product
        } else {
          KT_UNROLL
          for (int v = 0; v < V; ++v) multiply_add(sums[r][v], value, weights[v]);
        }
      }
    }
  }
}

// R rows by V vectors, prefetching `Lines` cache lines for each pair. A narrow panel, with none, is an adapter's.
template <class Tier, int R, int V, int Lines>
[[gnu::noinline]] void multiply_tile(const Gemm& gemm, Index row, Index column, Prefetcher& prefetcher) {
  using Operand = typename Tier::Operand;
  constexpr Index kLanes = Tier::kLanes;
  const Index b_stride = 2 * (Lines > 0 ? kPanel : gemm.width);
  const Bf16* b = gemm.panel + 2 * column;
  const Operand* a[R];
  KT_UNROLL
  for (int r = 0; r < R; ++r) {
    a[r] = static_cast<const Operand*>(gemm.a.data) + (row + r) * gemm.a.stride;
    opaque(a[r]);
  }
  Floats<kLanes> sums[R][V];
  const auto for_each_sum = [&](const auto& body) KT_LAMBDA {
    float* c = static_cast<float*>(gemm.c.data) + row * gemm.c.stride + column;
    const Index c_stride = gemm.c.stride;
    KT_UNROLL
    for (int r = 0; r < R; ++r, c += c_stride) {
      opaque(c);
      KT_UNROLL
      for (int v = 0; v < V; ++v) body(sums[r][v], c + v * kLanes);
    }
  };

  if (gemm.accumulate) {
    for_each_sum([](auto& sum, const float* c) KT_LAMBDA { sum = load<kLanes>(c); });
  } else {
    for_each_sum([](auto& sum, const float* c) KT_LAMBDA {
      sum = Floats<kLanes>{};
      __builtin_prefetch(c);  // often cold, and stored to at the end
    });
  }
  Index k = 0;
  do {
    auto [ahead, step] = Lines > 0 ? prefetcher.next_run() : Prefetcher::Run{};
    const Index end = Lines > 0 ? lesser(k + kPanel, gemm.depth) : gemm.depth;
    do {
      KT_UNROLL
      for (int line = 0; line < Lines; ++line) prefetch_to_l2(ahead + line * kCacheLine);
      ahead += step;
      multiply_pair<Tier>(sums, a, k, b);
      b += b_stride;
      k += 2;
      opaque(k);
    } while (k != end);
  } while (k != gemm.depth);
  for_each_sum([](const auto& sum, float* c) KT_LAMBDA { store(c, sum); });
}

// Vectors in a tile of a full-width panel. One or two rows take more, or the sums would wait on each other.
template <class Tier>
constexpr int wide_vectors(Index rows) {
  const int most = rows == 1 ? 8 : (rows == 2 ? 4 : Tier::kVectors);
  return static_cast<int>(lesser(most, kPanel / Tier::kLanes));
}

// The tile for the narrow panels of adapters.
template <class Tier>
constexpr int kNarrowVectors = static_cast<int>(lesser(Tier::kVectors, kWidthMultiple / Tier::kLanes));
template <class Tier>
constexpr int kNarrowRows = kNarrowVectors<Tier> == 1 ? 8 : Tier::kRows;

template <class Tier, bool Wide, int R>
KT_INLINE void multiply_rows(const Gemm& gemm, Range rows, Prefetcher& prefetcher) {
  if (rows.size() == R) {
    constexpr int kVectors = Wide ? wide_vectors<Tier>(R) : kNarrowVectors<Tier>;
    for (Index column = 0; column < gemm.width; column += Index{kVectors} * Tier::kLanes) {
      if constexpr (!Wide) {
        multiply_tile<Tier, R, kVectors, 0>(gemm, rows.begin, column, prefetcher);
      } else if (prefetcher.step() <= kCacheLine) {
        multiply_tile<Tier, R, kVectors, 1>(gemm, rows.begin, column, prefetcher);
      } else {
        multiply_tile<Tier, R, kVectors, 4>(gemm, rows.begin, column, prefetcher);
      }
    }
  } else if constexpr (R > 1) {
    multiply_rows<Tier, Wide, R - 1>(gemm, rows, prefetcher);
  }
}

// Rows are split evenly over the tiles, since a last tile of one row would take half as long as a full one.
template <class Tier, bool Wide, int R>
KT_INLINE void multiply_tiles(const Gemm& gemm, Prefetcher& prefetcher) {
  const Index tiles = ceil_div(gemm.rows, R);
  for (Index tile = 0; tile < tiles; ++tile) {
    multiply_rows<Tier, Wide, R>(gemm, Range{0, gemm.rows}.part(tile, tiles), prefetcher);
  }
}

template <class Tier>
void multiply(const Gemm& gemm, Prefetcher& prefetcher) {
  if (gemm.width == kPanel) {
    multiply_tiles<Tier, true, Tier::kRows>(gemm, prefetcher);
  } else {
    multiply_tiles<Tier, false, kNarrowRows<Tier>>(gemm, prefetcher);
  }
}

template <class Tier>
Index passes(Index rows) {
  const Index tiles = ceil_div(rows, Tier::kRows);
  return tiles * kPanel / (Index{wide_vectors<Tier>(rows / tiles)} * Tier::kLanes);
}

template <class Tier>
Index peak() {
  constexpr int kLanes = Tier::kLanes;
  constexpr int kChains = Tier::kRows * Tier::kVectors;
  constexpr bool kPairs = std::is_same_v<typename Tier::Operand, Bf16>;
  constexpr Index kRounds = 2'000'000;
  static const volatile float unknown = 0;
  auto factor = splat<Floats<kLanes>>(float{unknown});
  Floats<kLanes> sums[kChains];
  KT_UNROLL
  for (auto& sum : sums) sum = splat<Floats<kLanes>>(float{unknown});
  for (Index round = 0; round < kRounds; ++round) {
    KT_UNROLL for (auto& sum : sums) {
      if constexpr (kPairs) {
        sum = Tier::dot(sum, bits<Words<kLanes>>(factor), bits<Words<kLanes>>(factor));
      } else {
        sum = sum * factor + factor;
      }
    }
  }
  KT_UNROLL for (const auto& sum : sums) factor += sum;
  return kRounds * kChains * kLanes * (kPairs ? 4 : 2) + static_cast<Index>(factor[0]);
}

}  // namespace
}  // namespace kt::vector
