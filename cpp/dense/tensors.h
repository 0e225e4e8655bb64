// Callers' tensors, checked. Each function throws std::invalid_argument, naming the tensor.
#pragma once

#include <vector>

#include "base/error.h"
#include "kernels/table.h"

namespace kt {

inline void require_float_rows(std::string_view name, const View& view, std::initializer_list<Index> shape) {
  require_shape(name, view, shape);
  require_float(name, view);
  require(view.has_unit_stride(view.dims - 1), name, " must have a unit stride in its last dimension");
}

inline void require_bf16_rows(std::string_view name, const View& view, std::initializer_list<Index> shape) {
  require_float_rows(name, view, shape);
  require(view.type == DType::kBf16, name, " must be bfloat16");
}

inline Rows float_rows(std::string_view name, const View& view, Index rows, Index columns) {
  require_float_rows(name, view, {rows, columns});
  return view.rows();
}

// A vector in FP32, with zeros up to `padded`.
inline std::vector<float> widened(const Kernels& kernels, std::string_view name, const View& view, Index size,
                                  Index padded) {
  require_float_rows(name, view, {size});
  std::vector<float> values(padded);
  kernels.copy(view.rows(), {values.data(), DType::kF32, 0}, 1, size, size, 1);
  return values;
}

}  // namespace kt
