// Into a packed matrix and out of it, one row of its blocks at a time.
#pragma once

#include "quant/coded_matrix.h"
#include "quant/matrix.h"

namespace kt {

// `source` is the whole [out, in] matrix, BF16 or FP32, with a unit stride in either dimension, and `matrix` is BF16.
// Returns whether all weights are finite.
bool store_weights(const Kernels& kernels, const Matrix& matrix, Index out_block, const View& source);

// `scratch` is a worker's.
void store_codes(const Kernels& kernels, const Matrix& matrix, Index out_block, const CodedMatrix& source,
                 std::byte* scratch);

// Into a BF16 [out, in].
void load_weights(const Kernels& kernels, const Matrix& matrix, Index out_block, Rows target);

}  // namespace kt
