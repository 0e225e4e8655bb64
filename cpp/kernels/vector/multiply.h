// The register-tiled product.
#pragma once

#include "base/pages.h"
#include "kernels/table.h"
#include "kernels/vector/accumulate.h"
#include "kernels/vector/panel.h"

namespace kt::vector {
namespace {

// What a tier tells the products: the lanes in a vector, and the rows and the vectors of its largest tile. It
// multiplies floats, and widens BF16 weights, unless it derives from this to name `Operand = Bf16` and a `dot(i, sum,
// a, b)` that adds the products of pairs to a tile's sum number i.
template <int LaneCount, int RowCount, int VectorCount>
struct Shape {
  using Operand = float;
  using Sum = Words<LaneCount>;  // of integers
  static constexpr int kLanes = LaneCount;
  static constexpr int kRows = RowCount;
  static constexpr int kVectors = VectorCount;
};

// Adds steps `k` and `k + 1` of the depth to the sums.
template <class Tier, int R, int V, class Weight>
KT_INLINE void multiply_pair(Floats<Tier::kLanes> (&sums)[R][V], const typename Tier::Operand* const (&a)[R], Index k,
                             const Weight*& b) {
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
      for (int v = 0; v < V; ++v) Tier::dot(r * V + v, sums[r][v], pair, weights[v]);
    }
  } else {
    KT_UNROLL
    for (int half = 0; half < 2; ++half) {
      opaque(b);  // loading the pairs again is free; keeping them would spill a sum
      Floats<kLanes> weights[V];
      KT_UNROLL
      for (int r = 0; r < R; ++r) {
        const auto value = splat<Floats<kLanes>>((a[r] + k)[half]);
        KT_UNROLL
        for (int v = 0; v < V; ++v) {
          if (r == 0 && std::is_same_v<Weight, float>) {
            weights[v] = read<Floats<kLanes>>(b + half * kPanel + kLanes * v);
          } else if (r == 0) {
            const auto [even, odd] = split<kLanes>(read<Pairs>(b + 2 * kLanes * v));
            weights[v] = half == 0 ? even : odd;
          }
          if constexpr (V == 1) {
            sums[r][0] += value * weights[0];  // used once, so AVX-512 can fold the broadcast into the product
          } else {
            multiply_add(r * V + v, sums[r][v], value, weights[v]);
          }
        }
      }
    }
  }
}

// `count` tiles of `height` rows, one below the other.
struct Tiles {
  Index row;
  Index height;
  Index count;
};

// Rows are split evenly over the tiles, since a last tile of one row would take half as long as a full one.
class Tiling {
 public:
  KT_INLINE Tiling(Index rows, Index most)
      : count_(ceil_div(rows, most)), height_(rows / count_), shorter_(count_ - rows % count_) {}

  KT_INLINE Index count() const { return count_; }

  // Calls `body(Tiles)` for the shorter and then for the taller ones among `tiles`.
  template <class Body>
  KT_INLINE void for_each(Range tiles, const Body& body) const {
    while (tiles.size() > 0) {
      const bool taller = tiles.begin >= shorter_;
      const Index end = taller ? tiles.end : lesser(tiles.end, shorter_);
      body(Tiles{tiles.begin * height_ + (taller ? tiles.begin - shorter_ : 0), height_ + taller, end - tiles.begin});
      tiles.begin = end;
    }
  }

 private:
  Index count_;
  Index height_;
  Index shorter_;
};

// Whether the left side is worth prefetching. Tiers that multiply pairs outrun anything but L2, which it has often
// left by the time that the next panel needs it. The others gain only once it is far beyond L2.
template <class Tier>
KT_INLINE bool outruns_left_side(const PanelProduct& product) {
  constexpr Index kManyRows = 40;
  constexpr Index kManyFloats = Index{1} << 19;
  if constexpr (std::is_same_v<typename Tier::Operand, Bf16>)
    return product.rows >= kManyRows || product.width < kPanel;
  return product.rows * product.whole_depth >= kManyFloats && product.width == kPanel;
}

// A tile's loop over the depth is a `Walk`. It calls `step(i)` for pair i from `k` on, and moves `k` over at least
// one block. This one takes any panel, all at once.
struct PlainWalk {
  static constexpr bool kFullWidth = false;
  static constexpr bool kByBlocks = false;

  KT_INLINE void operator()(Index& k, Index depth, const auto& step) const {
    do {
      step(0);
      k += 2;
      opaque(k);
    } while (k != depth);
  }
};

// Pairs in one round of the inner loop. Where a pair is few instructions, the loop's own would compete with them.
template <class Tier>
constexpr int kUnrolled = std::is_same_v<typename Tier::Operand, Bf16> ? 4 : 2;

KT_INLINE void prefetch_weights(const std::byte* first, int lines, bool to_l1) {
  KT_UNROLL
  for (int line = 0; line < lines; ++line) {
    if (to_l1) {
      prefetch_to_l1(first + line * kCacheLine);
    } else {
      prefetch_to_l2(first + line * kCacheLine);
    }
  }
}

// Over whole blocks, prefetching `Lines` cache lines for each pair. More than one means few rows and so shallow steps,
// whose weights can go straight to L1.
template <class Tier, int Lines, bool FullWidth = true>
struct PrefetchingWalk {
  static constexpr bool kFullWidth = FullWidth;
  static constexpr bool kByBlocks = true;

  Prefetcher& prefetcher;
  bool stops_at_l2;

  KT_INLINE void operator()(Index& k, Index /*depth*/, const auto& step) const {
    Prefetcher::Run run = prefetcher.next_run();
    do {
      KT_UNROLL
      for (int pair = 0; pair < kUnrolled<Tier>; ++pair) {
        prefetch_weights(run.address + pair * Lines * kCacheLine, Lines,
                         std::is_same_v<typename Tier::Operand, Bf16> ? !stops_at_l2 : Lines > 1);
        step(pair);
      }
      run.address += kUnrolled<Tier> * run.step;
      k += 2 * kUnrolled<Tier>;
      opaque(k);
    } while (k % kPanel != 0);
  }
};

// On Zen 5 a tile that starts by loading c waits about 70 cycles behind the stores of the tile before. Adding c at the
// end uses idle units there, and makes shallow steps nearly free.
template <class Tier>
constexpr bool kAddsLast = std::is_same_v<typename Tier::Operand, Bf16>;

// Tiles of R rows by V vectors, across `panel`, which stands in for the product's own. An FP32 one has the full width.
template <class Tier, int R, int V, class Weight, class Walk>
[[gnu::noinline]] void multiply_tiles(const PanelProduct& product, const Weight* panel, Tiles tiles,
                                      const Walk& first_walk) {
  using Operand = typename Tier::Operand;
  constexpr Index kLanes = Tier::kLanes;
  // The inner loop needs every register, so the rest of the state stays in memory. GCC would park it in vector
  // registers, and getting it back from there waits behind all the queued products.
  struct {
    Walk walk;
    const Weight* panel;
    const Operand* a;
    const std::int32_t* index;
    float* c;
    Index a_stride, c_stride, depth, width, rows, row, end, column;
    bool accumulate, fetches;
    LineQueue* queue;
    Index queue_pace;
  } at{first_walk,
       panel,
       static_cast<const Operand*>(product.a.data),
       product.a.index,
       static_cast<float*>(product.c.data) + tiles.row * product.c.stride,
       product.a.stride,
       product.c.stride,
       product.depth,
       product.width,
       product.rows,
       tiles.row,
       tiles.row + tiles.count * R,
       0,
       product.accumulate,
       outruns_left_side<Tier>(product),
       product.queue,
       product.queue_pace};
  const auto forget = [&at]() KT_LAMBDA { asm volatile("" : "+m"(at)); };
  const auto for_each_row = [&at](Index first, Index column, const auto& body) KT_LAMBDA {
    const Index stride = at.a_stride;
    const Operand* const left = at.a + column;
    if (at.index != nullptr) {
      KT_UNROLL
      for (int r = 0; r < R; ++r) body(r, left + at.index[first + r] * stride);
    } else {
      const Operand* start = left + first * stride;
      KT_UNROLL
      for (int r = 0; r < R; ++r, start += stride) {
        opaque(start);
        body(r, start);
      }
    }
  };
  constexpr bool kOneColumn = Walk::kFullWidth && V * kLanes == kPanel;

  do {
    forget();
    const Index width = Walk::kFullWidth ? kPanel : at.width;
    const Weight* b = at.panel + (kOneColumn ? 0 : at.column * kColumnStep<Weight>);
    const Operand* a[R];
    for_each_row(at.row, 0, [&a](int r, const Operand* start) KT_LAMBDA { a[r] = start; });
    KT_UNROLL
    for (const Operand*& start : a) opaque(start);
    Floats<kLanes> sums[R][V];
    const auto for_each_sum = [&](const auto& body) KT_LAMBDA {
      const Index c_stride = at.c_stride;
      float* c = at.c + (kOneColumn ? 0 : at.column);
      KT_UNROLL
      for (int r = 0; r < R; ++r, c += c_stride) {
        opaque(c);
        KT_UNROLL
        for (int v = 0; v < V; ++v) body(sums[r][v], c + v * kLanes);
      }
    };
    if (at.accumulate && !kAddsLast<Tier>) {
      for_each_sum([](auto& sum, const float* c) KT_LAMBDA { sum = load<kLanes>(c); });
    } else if (at.accumulate) {
      for_each_sum([](auto& sum, const float*) KT_LAMBDA { sum = Floats<kLanes>{}; });
    } else {
      for_each_sum([](auto& sum, const float* c) KT_LAMBDA {
        sum = Floats<kLanes>{};
        prefetch_to_l1(c);  // often cold, and stored to at the end
      });
    }

    Index k = 0;
    do {
      forget();
      if (at.queue_pace > 0) at.queue->fetch(at.queue_pace);
      if (Walk::kByBlocks && at.fetches) {
        // The tile below, or the first one of the next call. The tiles across a panel share the block's lines.
        constexpr Index kColumns = Walk::kFullWidth ? V * kLanes : kPanel;
        const bool last = at.row + R == at.rows;
        const Index column = k + (last ? at.depth : 0) + (kColumns < kPanel ? at.column : 0);
        for_each_row(last ? 0 : lesser(at.row + R, at.rows - R), column, [](int, const Operand* start) KT_LAMBDA {
          KT_UNROLL
          for (Index i = 0; i < kColumns; i += kCacheLine / sizeof(Operand)) {
            (std::is_same_v<Operand, Bf16> ? prefetch_to_l1 : prefetch_to_l2)(start + i);
          }
        });
      }
      at.walk(k, at.depth, [&](int pair) KT_LAMBDA {
        multiply_pair<Tier>(sums, a, k + 2 * pair, b);
        b += 2 * width;
      });
      forget();
    } while (k != at.depth);
    if (at.accumulate && kAddsLast<Tier>) {
      for_each_sum([](const auto& sum, float* c) KT_LAMBDA { store(c, sum + load<kLanes>(c)); });
    } else {
      for_each_sum([](const auto& sum, float* c) KT_LAMBDA { store(c, sum); });
    }

    if constexpr (!kOneColumn) {
      at.column += V * kLanes;
      if (at.column < width) continue;
    }
    at.column = 0;
    at.c += R * at.c_stride;
    at.row += R;
  } while (at.row != at.end);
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

template <class Tier, class Weight, class Walk>
KT_INLINE void multiply_wide(const PanelProduct& product, const Weight* panel, Tiles tiles, Walk walk) {
  with_constant<1, Tier::kRows>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
    multiply_tiles<Tier, R, wide_vectors<Tier>(R)>(product, panel, tiles, walk);
  });
}

// For a panel of whole blocks.
template <class Tier, class Weight>
void multiply_prefetching(const PanelProduct& product, const Weight* panel, Tiles tiles, Prefetcher& prefetcher) {
  // An FP32 panel shares the prefetching with the pass that wrote it.
  constexpr int kMostLines = std::is_same_v<Weight, float> ? 2 : 4;
  if (prefetcher.step() <= kCacheLine) {
    multiply_wide<Tier>(product, panel, tiles, PrefetchingWalk<Tier, 1>{prefetcher, product.stops_at_l2});
  } else if (prefetcher.step() <= 2 * kCacheLine) {
    multiply_wide<Tier>(product, panel, tiles, PrefetchingWalk<Tier, 2>{prefetcher, product.stops_at_l2});
  } else {
    multiply_wide<Tier>(product, panel, tiles, PrefetchingWalk<Tier, kMostLines>{prefetcher, product.stops_at_l2});
  }
}

template <class Tier>
void multiply(const PanelProduct& product, Prefetcher& prefetcher) {
  if (product.rows == 0) return;
  const Tiling tiling =
      product.width == kPanel ? Tiling(product.rows, Tier::kRows) : Tiling(product.rows, kNarrowRows<Tier>);
  tiling.for_each({0, tiling.count()}, [&](Tiles tiles) KT_LAMBDA {
    const bool whole_blocks = product.depth % kPanel == 0;
    if (product.width < kPanel) {
      with_constant<1, kNarrowRows<Tier>>(tiles.height, [&]<int R>(Lanes<R>) KT_LAMBDA {
        if (whole_blocks) {
          multiply_tiles<Tier, R, kNarrowVectors<Tier>>(
              product, product.panel, tiles, PrefetchingWalk<Tier, 1, false>{prefetcher, product.stops_at_l2});
        } else {
          multiply_tiles<Tier, R, kNarrowVectors<Tier>>(product, product.panel, tiles, PlainWalk());
        }
      });
    } else if (!whole_blocks) {
      multiply_wide<Tier>(product, product.panel, tiles, PlainWalk());
    } else {
      multiply_prefetching<Tier>(product, product.panel, tiles, prefetcher);
    }
  });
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
    KT_UNROLL for (int i = 0; i < kChains; ++i) {
      if constexpr (kPairs) {
        Tier::dot(i, sums[i], bits<Words<kLanes>>(factor), bits<Words<kLanes>>(factor));
      } else {
        sums[i] = sums[i] * factor + factor;
      }
    }
  }
  KT_UNROLL for (const auto& sum : sums) factor += sum;
  return kRounds * kChains * kLanes * (kPairs ? 4 : 2) + static_cast<Index>(factor[0]);
}

}  // namespace
}  // namespace kt::vector
