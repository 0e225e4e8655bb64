#include "moe/engine.h"

#include <algorithm>

namespace kt {

void Engine::multiply(const Strip& strip, const StripProduct& product, const std::function<Strip()>& following) {
  worker_.work += multiply_strip(kernels_, strip, product, space_.panel, following);
}

Rows Engine::masked_copy(Rows source, Index rows, Index columns, Index padded_columns, DropMask mask,
                         Index first_column) {
  if (mask.row_keys == nullptr) return source;
  const Rows masked{space_.masked, source.type, Workspace::kMaskedStride};
  mask.first_column += first_column;
  kernels_.copy(source, masked, rows, columns, padded_columns, 1);
  kernels_.drop(masked, rows, columns, mask);
  return masked;
}

void Engine::multiply(const DenseProduct& product) {
  const Dense& b = product.b;
  for (Index first = 0; first < b.depth; first += Workspace::kDenseStep) {
    const Index depth = lesser(Workspace::kDenseStep, b.depth - first);
    const Index padded_depth = round_up(depth, kernels_.depth_multiple);
    const Rows a = masked_copy(product.a.from(0, first), product.rows, depth, padded_depth, product.a_mask, first);
    const Dense step{b.transposed ? b.rows.from(0, first) : b.rows.from(first), depth, b.width, b.transposed};
    for (Index column = 0; column < b.width; column += kPanel) {
      const Dense part = step.panel(column / kPanel);
      const Index width = round_up(part.width, kWidthMultiple);
      const Rows source = masked_copy(part.rows, depth, part.width, part.width, product.b_mask, column);
      const auto pack = b.transposed ? kernels_.pack_columns : kernels_.pack_rows;
      pack({source, depth, part.width, space_.panel, padded_depth, width});
      if (column + kPanel < b.width) prefetch(step.panel(column / kPanel + 1));
      Prefetcher nothing;
      kernels_.multiply({a, space_.panel, product.c.from(0, column), product.rows, padded_depth, width,
                         product.accumulate || first > 0},
                        nothing);
      worker_.work.flops += 2 * product.rows * padded_depth * width;
    }
  }
}

void Engine::add_masked(Rows a, const Dense& b, Rows c, Index rows, const DropMask& mask) {
  if (mask.row_keys == nullptr) {
    multiply({.a = a, .b = b, .c = c, .rows = rows, .accumulate = true});
    return;
  }
  multiply({.a = a, .b = b, .c = tile(1), .rows = rows});
  kernels_.drop(tile(1), rows, b.width, mask);
  constexpr std::array kOnes{1.0F, 1.0F};
  for (Index row = 0; row < rows; ++row) {
    const std::array<const float*, 2> terms{c.row<float>(row), tile(1).row<float>(row)};
    kernels_.sum_rows(terms.data(), kOnes.data(), std::ssize(terms), b.width, c.from(row));
  }
}

void Engine::broadcast(const float* bias, Rows c, Index rows) {
  kernels_.copy({const_cast<float*>(bias), DType::kF32, 0}, c, rows, kPanel, kPanel, 1);
}

void prefetch(const Dense& dense) {
  // A longer burst would only wait for its own first lines.
  constexpr Index kMostLines = 96;
  Index rows = dense.transposed ? dense.width : dense.depth;
  Index columns = dense.transposed ? dense.depth : dense.width;
  if (dense.rows.index == nullptr && dense.rows.stride == columns) columns *= std::exchange(rows, 1);
  const Index bytes = lesser(columns * size_of(dense.rows.type), kMostLines * kCacheLine);
  rows = lesser(rows, kMostLines / ceil_div(bytes, kCacheLine));
  for (Index row = 0; row < rows; ++row) {
    const Index position = dense.rows.index != nullptr ? dense.rows.index[row] : row;
    const auto* start =
        static_cast<const std::byte*>(dense.rows.data) + position * dense.rows.stride * size_of(dense.rows.type);
    for (Index offset = 0; offset < bytes; offset += kCacheLine) prefetch_to_l2(start + offset);
  }
}

}  // namespace kt
