// The product on AMX tiles. A panel's layout is a B tile's, so the weights are read where they lie.
//
// Tiles 0 to 3 hold sums, 4 and 5 rows of a, and 6 and 7 columns of the panel. This file is compiled for the baseline:
// apart from the tile instructions it runs anywhere, which lets the tests emulate only those.
#include "base/pages.h"
#include "kernels/amx/instructions.h"
#include "kernels/amx/tier.h"

namespace kt {
namespace amx {
namespace {

constexpr int kFirstA = 4;
constexpr int kFirstB = 6;
constexpr int kTiles = 8;
constexpr Index kTileDepth = kTileRowBytes / sizeof(Bf16);
constexpr Index kTileWidth = kTileRowBytes / sizeof(float);
constexpr Index kTileFlops = 2 * kTileRows * kTileDepth * kTileWidth;
static_assert(kTileWidth == kWidthMultiple && kPiece == kTileDepth);

// Calls `body.operator()<i>()` for each i below Count: a tile's number is part of the instruction.
template <int Count, int I = 0, class Body>
KT_INLINE void unrolled(const Body& body) {
  if constexpr (I < Count) {
    body.template operator()<I>();
    unrolled<Count, I + 1>(body);
  }
}

#define KT_EACH(i) [&]<int i>() __attribute__((always_inline))  // NOLINT(bugprone-macro-parentheses)

struct Configs {
  Config of_height[kTileRows + 1];
};

constexpr Configs make_configs() {
  Configs configs{};
  for (int height = 1; height <= kTileRows; ++height) {
    Config& config = configs.of_height[height];
    config.palette = 1;
    for (int tile = 0; tile < kTiles; ++tile) {
      config.row_bytes[tile] = kTileRowBytes;
      config.rows[tile] = tile < kFirstB ? height : kTileDepth / 2;
    }
  }
  return configs;
}

constexpr Configs kConfigs = make_configs();

// Loading a configuration costs as much as a dozen products, and reading it back about one.
void configure(Index height) {
  const Config& wanted = kConfigs.of_height[height];
  Config current;
  store_config(current);
  if (__builtin_memcmp(&current, &wanted, sizeof(Config)) != 0) load_config(wanted);
}

void enter(ThreadState& found) { store_config(reinterpret_cast<Config&>(found)); }

void leave(const ThreadState& found) {
  const auto& config = reinterpret_cast<const Config&>(found);
  if (config.palette == 0) {
    release_tiles();
  } else {
    load_config(config);
  }
}

// The operand whose loads are streamed, so that the other stays in L1.
enum class Streamed : std::uint8_t { kNeither, kRows, kColumns };

// A tile of rows starts where `rows` says. Two may overlap: both are loaded before either is stored, and they get the
// same values.
template <int R>
using RowTiles = const Index (&)[R];

// R tiles of rows by C of columns. `between()` runs beside the products of each step of the depth.
template <int R, int C, Streamed S>
[[gnu::noinline]] void multiply_block(const PanelProduct& product, RowTiles<R> rows, Index column,
                                      const auto& between) {
  const Index a_stride = product.a.stride * Index{sizeof(Bf16)};
  const Index b_stride = product.width * 2 * Index{sizeof(Bf16)};
  const Index c_stride = product.c.stride * Index{sizeof(float)};
  const Bf16* a[R];
  float* c[R];
  unrolled<R>(KT_EACH(r) {
    a[r] = static_cast<const Bf16*>(product.a.data) + rows[r] * product.a.stride;
    c[r] = static_cast<float*>(product.c.data) + rows[r] * product.c.stride + column;
  });
  if (product.accumulate) {
    unrolled<R * C>(KT_EACH(sum) { load_tile<sum>(c[sum / C] + sum % C * kTileWidth, c_stride); });
  } else {
    unrolled<R * C>(KT_EACH(sum) { zero_tile<sum>(); });
  }
  // Sums that go straight to a wide result are seldom in any cache of this core.
  if (!product.accumulate && product.c.stride > kPanel) {
    for (Index row = 0; row < lesser(product.rows, kTileRows); ++row)
      unrolled<R * C>(KT_EACH(sum) { prefetch_to_l2(c[sum / C] + row * product.c.stride + sum % C * kTileWidth); });
  }

  const Bf16* b = product.panel + 2 * column;
  const Index b_step = kTileDepth * product.width;
  const Index depth = product.depth;
  for (Index k = 0; k < depth; k += kTileDepth, b += b_step) {
    // Tiles are not renamed, so each load comes just before its first use, as long after its last as it can.
    unrolled<C>(KT_EACH(j) {
      constexpr int kB = kFirstB + j % 2;
      load_tile<kB, S == Streamed::kColumns>(b + j * 2 * kTileWidth, b_stride);
      unrolled<R>(KT_EACH(r) {
        if constexpr (j == 0) load_tile<kFirstA + r, S == Streamed::kRows>(a[r] + k, a_stride);
        multiply_tiles<r * C + j, kFirstA + r, kB>();
      });
    });
    between();
  }
  unrolled<R * C>(KT_EACH(sum) { store_tile<sum>(c[sum / C] + sum % C * kTileWidth, c_stride); });
}

// Covers the columns from `column` on with blocks of C tiles, then with a narrower one.
template <int R, int C, Streamed S>
KT_INLINE void multiply_columns(const PanelProduct& product, RowTiles<R> rows, Index column, const auto& between) {
  for (; column + C * kTileWidth <= product.width; column += C * kTileWidth) {
    multiply_block<R, C, S>(product, rows, column, between);
  }
  if constexpr (C > 1) multiply_columns<R, C - 1, S>(product, rows, column, between);
}

// Calls `body(tiles)` for pairs of tiles, after a single one if they are odd in number. The last tile moves up to end
// with the last row, so only a product of under 16 rows needs another configuration.
KT_INLINE void for_each_block_of(Index rows, const auto& body) {
  Index row = 0;
  if (ceil_div(rows, kTileRows) % 2 != 0) {
    const Index single[] = {0};
    body(single);
    row = kTileRows;
  }
  for (; row < rows; row += 2 * kTileRows) {
    const Index pair[] = {row, lesser(row + kTileRows, rows - kTileRows)};
    body(pair);
  }
}

Index passes(Index rows) { return ceil_div(rows, kTileRows); }

void multiply(const PanelProduct& product, Prefetcher& prefetcher) {
  if (product.rows == 0) return;
  configure(lesser(product.rows, kTileRows));
  const Index tiles = passes(product.rows);
  const Index blocks = tiles % 2 + tiles / 2 * ceil_div(product.width, 2 * kTileWidth);
  StepPacer pacer(product, prefetcher, tiles, blocks * product.depth / kTileDepth);
  const auto between = [&pacer]() KT_LAMBDA { pacer.step(); };
  for_each_block_of(product.rows, [&]<int R>(RowTiles<R> rows) KT_LAMBDA {
    // Both sides of a shallow product fit in L1.
    if (product.depth <= 4 * kPanel) return multiply_columns<R, 4 / R, Streamed::kNeither>(product, rows, 0, between);
    multiply_columns<R, 4 / R, Streamed::kColumns>(product, rows, 0, between);
  });
}

// Half a panel at a time, which the first block of rows packs a little ahead of its products.
void multiply_fed(const PanelProduct& product, const Feeder& feeder, Prefetcher& prefetcher) {
  constexpr Index kLead = 2 * kPiece;
  if (product.rows == 0) return;
  configure(lesser(product.rows, kTileRows));
  const Index tiles = passes(product.rows);
  StepPacer pacer(product, prefetcher, tiles + 1, 2 * (ceil_div(tiles, 2) + 1) * product.depth / kTileDepth);
  alignas(kCacheLine) Bf16 panel[kMaxFedStep * kPiece];
  PanelProduct half = product;
  half.panel = panel;
  half.width = kPiece;
  for (Index column = 0; column < kPanel; column += kPiece) {
    half.c = product.c.from(0, column);
    Index packed = 0;
    const auto pack = [&]() KT_LAMBDA {
      if (packed == half.depth) return;
      feeder.pack(feeder.source, packed, column, panel + packed * kPiece);
      packed += kPiece;
      pacer.step();
    };
    const auto between = [&]() KT_LAMBDA {
      pacer.step();
      pack();
    };
    for (Index k = 0; k < kLead; k += kPiece) pack();
    for_each_block_of(half.rows, [&]<int R>(RowTiles<R> rows)
                                     KT_LAMBDA { multiply_block<R, 2, Streamed::kRows>(half, rows, 0, between); });
  }
}

// R tiles of 8-bit rows by C of columns. The block before, `waiting`, is scaled while the tiles are busy with this one.
template <int R, int C>
[[gnu::noinline]] void multiply_int8_block(const Int8Kernels& kernels, const PanelProduct& product,
                                           const Int8Operands& operands, Index row, Index column, std::int32_t* sums,
                                           Int8Sums& waiting, Prefetcher& prefetcher) {
  constexpr Index kWidth = C * kTileWidth;
  const Index height = lesser(product.rows, kTileRows);
  const std::int8_t* a[R];
  unrolled<R>(KT_EACH(r) { a[r] = operands.a[row + r * height].codes; });
  unrolled<R * C>(KT_EACH(sum) { zero_tile<sum>(); });
  const std::uint32_t* b = operands.panel.codes + column;
  const Index depth = product.depth;
  for (Index k = 0; k < depth; k += kPanel, b += kInt8BlockWords) {
    const Prefetcher::Run run = prefetcher.next_run();
    if (product.queue_pace > 0) product.queue->fetch(product.queue_pace);
    for (Index offset = 0; offset < run.step * Prefetcher::kSteps; offset += kCacheLine)
      prefetch_to_l2(run.address + offset);
    unrolled<C>(KT_EACH(j) {
      constexpr int kB = kFirstB + j % 2;
      load_tile<kB>(b + j * kTileWidth, kPanel * sizeof(*b));
      unrolled<R>(KT_EACH(r) {
        if constexpr (j == 0) load_tile<kFirstA + r>(a[r] + k, sizeof(Int8Row));
        multiply_int8_tiles<r * C + j, kFirstA + r, kB>();
      });
    });
  }
  kernels.add_sums(product, operands, waiting);
  unrolled<R * C>(KT_EACH(sum) {
    store_tile<sum>(sums + sum / C * height * kWidth + sum % C * kTileWidth, kWidth * sizeof(*sums));
  });
  waiting = {sums, {row, lesser(row + R * height, operands.a->count)}, {column, column + kWidth}};
}

// Tiles are as high as those of the BF16 terms around them. The last may read rows that do not count.
void multiply_int8(const Int8Kernels& kernels, const PanelProduct& product, const Int8Operands& operands,
                   Prefetcher& prefetcher) {
  const Index height = lesser(product.rows, kTileRows);
  const Index count = operands.a->count;
  configure(height);
  alignas(kCacheLine) std::int32_t sums[kTileRows * kPanel];
  Int8Sums waiting{};
  Index row = 0;
  for (; row + height < count; row += 2 * height) {
    for (Index column = 0; column < kPanel; column += 2 * kTileWidth)
      multiply_int8_block<2, 2>(kernels, product, operands, row, column, sums, waiting, prefetcher);
  }
  if (row < count) multiply_int8_block<1, 4>(kernels, product, operands, row, 0, sums, waiting, prefetcher);
  kernels.add_sums(product, operands, waiting);
}

Index peak() {
  constexpr Index kRounds = 8192;
  constexpr int kProducts = 16;
  ThreadState found;
  enter(found);
  load_config(kConfigs.of_height[kTileRows]);
  for (Index round = 0; round < kRounds; ++round) {
    unrolled<kProducts>(KT_EACH(i) { multiply_tiles<i % 4, kFirstA + i % 2, kFirstB + i / 2 % 2>(); });
  }
  leave(found);
  return kRounds * kProducts * kTileFlops;
}

}  // namespace
}  // namespace amx

Kernels with_amx(const Kernels& vectors) {
  Kernels kernels = vectors;
  kernels.name = "amx";
  kernels.depth_multiple = amx::kTileDepth;
  kernels.takes_index = false;
  kernels.int16 = nullptr;
  kernels.multiply = amx::multiply;
  kernels.passes = amx::passes;
  kernels.multiply_pipelined = nullptr;
  kernels.multiply_packing = nullptr;
  kernels.multiply_fed = amx::multiply_fed;
  kernels.peak = amx::peak;
  kernels.unlock = request_amx;
  kernels.enter = amx::enter;
  kernels.leave = amx::leave;
  return kernels;
}

Int8Kernels with_amx_int8(const Int8Kernels& vectors) {
  Int8Kernels kernels = vectors;
  kernels.pays = true;
  kernels.unsigned_weights = false;
  kernels.multiply = amx::multiply_int8;
  kernels.passes = amx::passes;
  return kernels;
}

}  // namespace kt
