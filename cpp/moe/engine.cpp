#include "moe/engine.h"

#include <algorithm>

#include "moe/row_fetcher.h"

namespace kt {
namespace {

Dense step_of(const Dense& b, Index first) {
  return {b.transposed ? b.rows.from(0, first) : b.rows.from(first), lesser(Workspace::kDenseStep, b.depth - first),
          b.width, b.transposed};
}

// Of a matrix without an index.
Blocks blocks_of(const Dense& dense) {
  const Index stride = dense.rows.stride * size_of(dense.rows.type);
  const Index bytes = dense.row_length() * size_of(dense.rows.type);
  const auto* first = static_cast<const std::byte*>(dense.rows.data);
  return stride == bytes ? Blocks{first, 0, bytes * dense.row_count(), 1}
                         : Blocks{first, stride, bytes, dense.row_count()};
}

}  // namespace

void Engine::multiply(const Strip& strip, const StripProduct& product, const std::function<Strip()>& following) {
  worker_.work += strips_.multiply(strip, product, following);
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
    const Dense step = step_of(b, first);
    const Dense next = first + depth < b.depth ? step_of(b, first + depth) : step_of(product.next, 0);
    constexpr Index kRowsPerPass = 8;
    Prefetcher prefetcher;
    if (next.depth > 0) prefetcher = {blocks_of(next), ceil_div(product.rows, kRowsPerPass) * ceil_div(depth, kPanel)};
    for (Index column = 0; column < b.width; column += kPanel) {
      const Dense part = step.panel(column / kPanel);
      const Index width = round_up(part.width, kWidthMultiple);
      const Rows source = masked_copy(part.rows, depth, part.width, part.width, product.b_mask, column);
      const auto pack = b.transposed ? kernels_.pack_columns : kernels_.pack_rows;
      pack({source, depth, part.width, space_.panel, padded_depth, width});
      kernels_.multiply({a, space_.panel, product.c.from(0, column), product.rows, padded_depth, width,
                         product.accumulate || first > 0},
                        prefetcher);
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
  constexpr Index kMostLines = 96;
  RowFetcher(dense.rows, dense.row_count(), dense.row_length()).fetch(kMostLines);
}

}  // namespace kt
