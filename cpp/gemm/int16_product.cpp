#include "gemm/int16_product.h"

#include "base/pages.h"

namespace kt {
namespace {

constexpr Index kRowsAtOnce = 24;

// Adds to each of `rows` the columns that it missed.
void add_missed(const Kernels& kernels, const PanelProduct& product, std::span<const Index> rows,
                const std::uint8_t* missed) {
  constexpr Index kStride = kInt16Depth + 32;  // not a power of two, which would put the rows in a few cache sets
  alignas(kCacheLine) float left[kRowsAtOnce * kStride];
  alignas(kCacheLine) float results[kRowsAtOnce * kPanel];
  const Rows a{left, kernels.operand, kStride};
  const Rows sums{results, DType::kF32, kPanel};
  const Index count = std::ssize(rows);
  for (Index i = 0; i < count; ++i)
    kernels.copy(product.a.from(rows[i]), a.from(i), 1, product.depth, product.depth, 1);
  Prefetcher nothing;
  kernels.multiply({a, product.panel, sums, count, product.depth, kPanel, false}, nothing);
  for (Index i = 0; i < count; ++i) {
    for (Index column = 0; column < kPanel; column += kWidthMultiple) {
      if ((missed[rows[i]] >> column / kWidthMultiple & 1) == 0) continue;
      const Rows c = product.c.from(rows[i], column);
      kernels.add_rows(c.row<float>(0), sums.row<float>(i) + column, kWidthMultiple, c);
    }
  }
}

using Missed = std::array<std::uint8_t, kRowBlock>;

Index add_all_missed(const Kernels& kernels, const PanelProduct& product, const Missed& missed) {
  std::array<Index, kRowBlock> rows{};
  Index count = 0;
  for (Index row = 0; row < product.rows; ++row) {
    if (missed[row] != 0) rows[count++] = row;
  }
  for (Index first = 0; first < count; first += kRowsAtOnce)
    add_missed(kernels, product, std::span(rows).subspan(first, lesser(kRowsAtOnce, count - first)), missed.data());
  return count;
}

}  // namespace

Index multiply_in_int16(const Kernels& kernels, const PanelProduct& product, const Int16Row* codes,
                        Prefetcher& prefetcher) {
  Missed missed{};
  kernels.int16->multiply(product, codes, missed.data(), prefetcher);
  return missed == Missed{} ? 0 : add_all_missed(kernels, product, missed);
}

Index multiply_codes_in_int16(const Kernels& kernels, PanelProduct& product, const Int16Row* codes,
                              const CodedBlocks& weights, bool transposed, Bf16* scratch, Prefetcher& prefetcher) {
  Missed missed{};
  bool taken = true;
  if (weights.code == Code::kBf16) {
    kernels.int16->multiply_transposed(product, codes, weights.blocks, missed.data(), prefetcher);
  } else {
    taken = kernels.int16->multiply_codes(product, codes, weights, transposed, missed.data(), prefetcher);
  }
  if (taken && missed == Missed{}) return 0;
  kernels.pack_blocks(weights, transposed, scratch, prefetcher);
  product.panel = scratch;
  return taken ? add_all_missed(kernels, product, missed) : multiply_in_int16(kernels, product, codes, prefetcher);
}

}  // namespace kt
