#pragma once

#include "kernels/table.h"
#include "support/tensor.h"

namespace kt::test {

// A row-major depth x width matrix in the order of a panel, padded with zeros.
inline Values as_panel(const Values& matrix, Index depth, Index width, Index padded_depth, Index padded_width) {
  Values panel(padded_depth * padded_width);
  for (Index k = 0; k < depth; ++k) {
    for (Index n = 0; n < width; ++n) panel[(k / 2 * padded_width + n) * 2 + k % 2] = matrix[k * width + n];
  }
  return panel;
}

inline Values transposed(const Values& matrix, Index rows, Index columns) {
  Values result(matrix.size());
  for (Index i = 0; i < rows * columns; ++i) result[i % columns * rows + i / columns] = matrix[i];
  return result;
}

// Of row-major matrices.
Values product_of(const Values& a, const Values& b, Index depth);

inline Blocks blocks_of(const Tensor& weights, Index count, Index blocks_apart = 1) {
  constexpr Index kBytes = kBlockElements * sizeof(Bf16);
  return {weights.as<std::byte>(), blocks_apart * kBytes, kBytes, count};
}

}  // namespace kt::test
