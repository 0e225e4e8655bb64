// The product on AMX tiles. A panel's layout is a B tile's, so the weights are read where they lie.
//
// Tiles 0 to 3 hold sums, 4 and 5 rows of a, and 6 and 7 columns of the panel. This file is compiled for the baseline:
// apart from the tile instructions it runs anywhere, which lets the tests emulate only those.
#include "base/pages.h"
#include "kernels/amx/instructions.h"
#include "kernels/int8.h"
#include "kernels/tables.h"
#include "runtime/cpu.h"

namespace kt {
namespace amx {
namespace {

constexpr int kFirstA = 4;
constexpr int kFirstB = 6;
constexpr int kTiles = 8;
constexpr Index kTileDepth = kTileRowBytes / sizeof(Bf16);
constexpr Index kTileWidth = kTileRowBytes / sizeof(float);
constexpr Index kTileFlops = 2 * kTileRows * kTileDepth * kTileWidth;
static_assert(kTileWidth == kWidthMultiple && kPanel == 2 * kTileDepth);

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

// R tiles of rows, each starting where `rows` says, by C tiles of columns. Two tiles may overlap: both are loaded
// before either is stored, and they get the same values.
template <int R, int C, bool KeepPanel>
[[gnu::noinline]] void multiply_block(const PanelProduct& product, const Index (&rows)[R], Index column,
                                      Prefetcher& prefetcher) {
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

  const Bf16* b = product.panel + 2 * column;
  const Index b_step = kTileDepth * product.width;
  const Index depth = product.depth;
  Prefetcher::Run run{};
  for (Index k = 0; k < depth; k += kTileDepth, b += b_step) {
    if (k % kPanel == 0) {
      run = prefetcher.next_run();
      if (product.queue_pace > 0) product.queue->fetch(product.queue_pace);
    }
    const Index half_run = run.step * Prefetcher::kSteps / 2;
    for (Index offset = 0; offset < half_run; offset += kCacheLine) prefetch_to_l2(run.address + offset);
    run.address += half_run;
    // Tiles are not renamed, so each load comes just before its first use, as long after its last as it can.
    unrolled<C>(KT_EACH(j) {
      constexpr int kB = kFirstB + j % 2;
      load_tile<kB, !KeepPanel>(b + j * 2 * kTileWidth, b_stride);
      unrolled<R>(KT_EACH(r) {
        if constexpr (j == 0) load_tile<kFirstA + r, KeepPanel>(a[r] + k, a_stride);
        multiply_tiles<r * C + j, kFirstA + r, kB>();
      });
    });
  }
  unrolled<R * C>(KT_EACH(sum) { store_tile<sum>(c[sum / C] + sum % C * kTileWidth, c_stride); });
}

// Covers the columns from `column` on with blocks of C tiles, then with a narrower one.
template <int R, int C, bool KeepPanel>
KT_INLINE void multiply_columns(const PanelProduct& product, const Index (&rows)[R], Index column,
                                Prefetcher& prefetcher) {
  for (; column + C * kTileWidth <= product.width; column += C * kTileWidth) {
    multiply_block<R, C, KeepPanel>(product, rows, column, prefetcher);
  }
  if constexpr (C > 1) multiply_columns<R, C - 1, KeepPanel>(product, rows, column, prefetcher);
}

// Blocks of 2 x 2 tiles, after one of 1 x 4 if the tiles of rows are odd in number. The last tile moves up to end with
// the last row, so only a product of under 16 rows needs another configuration.
template <bool KeepPanel>
KT_INLINE void multiply_rows(const PanelProduct& product, Prefetcher& prefetcher) {
  Index row = 0;
  if (ceil_div(product.rows, kTileRows) % 2 != 0) {
    multiply_columns<1, 4, KeepPanel>(product, {0}, 0, prefetcher);
    row = kTileRows;
  }
  for (; row < product.rows; row += 2 * kTileRows) {
    multiply_columns<2, 2, KeepPanel>(product, {row, lesser(row + kTileRows, product.rows - kTileRows)}, 0, prefetcher);
  }
}

// One operand stays in L1 and the other streams past it. With one block of rows, each weight is used only once.
KT_INLINE bool keeps_panel(Index rows) { return rows > 2 * kTileRows; }

void multiply(const PanelProduct& product, Prefetcher& prefetcher) {
  if (product.rows == 0) return;
  configure(lesser(product.rows, kTileRows));
  if (keeps_panel(product.rows)) {
    multiply_rows<true>(product, prefetcher);
  } else {
    multiply_rows<false>(product, prefetcher);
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

Index passes(Index rows) { return ceil_div(rows, kTileRows); }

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
  kernels.tile = {2 * amx::kTileRows, 2 * amx::kTileWidth};
  kernels.int16 = nullptr;
  kernels.multiply = amx::multiply;
  kernels.passes = amx::passes;
  kernels.multiply_pipelined = nullptr;
  kernels.multiply_packing = nullptr;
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
