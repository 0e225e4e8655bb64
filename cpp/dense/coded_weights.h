// A linear layer's weights in one of the experts' quantised formats, in memory that the caller owns.
#pragma once

#include "quant/matrix.h"
#include "runtime/runtime.h"

namespace kt {

// Throws unless `memory` is the packed matrix's bytes, from the start of a cache line.
Matrix coded_weights(const Format& format, Index out, Index in, const View& memory);

// The memory must be zero at first. `source` is BF16 or FP32. Throws if a weight is not finite.
void encode_weights(Runtime& runtime, const Kernels& kernels, const Matrix& matrix, const View& source);

// `target` is BF16.
void decode_weights(Runtime& runtime, const Kernels& kernels, const Matrix& matrix, const View& target);

}  // namespace kt
