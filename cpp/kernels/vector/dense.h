#pragma once

#include "kernels/vector/softmax.h"
#include "kernels/vector/tokens.h"

namespace kt::vector {
namespace {

template <int N>
constexpr DenseKernels make_dense_table(const delta::Algebra& algebra) {
  return {
      .mask_scores = mask_scores<N>,
      .softmax_step = softmax_step<N>,
      .softmax_gradient = softmax_gradient<N>,
      .scale_columns = scale_columns<N>,
      .dot_rows = dot_rows<N>,
      .normalise = normalise<N>,
      .rotate = rotate<N>,
      .score = score<N>,
      .delta = &algebra,
  };
}

}  // namespace
}  // namespace kt::vector
