#include "base/view.h"

#include <algorithm>

#include "base/error.h"

namespace kt {
namespace {

const char* name_of(DType type) {
  if (type == DType::kBf16) return "bfloat16";
  if (type == DType::kU8) return "uint8";
  return type == DType::kF32 ? "float32" : "int64";
}

}  // namespace

View View::dense(void* data, DType type, std::initializer_list<Index> shape) {
  View view{data, type, static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  Index step = 1;
  for (int dim = view.dims - 1; dim >= 0; --dim) {
    view.stride[dim] = step;
    step *= view.shape[dim];
  }
  return view;
}

bool View::is_dense() const {
  Index step = 1;
  bool adjacent = true;
  for (int dim = dims - 1; dim >= 0; --dim) {
    adjacent = adjacent && (shape[dim] == 1 || stride[dim] == step);
    step *= shape[dim];
  }
  return adjacent || step == 0;
}

std::string describe_shape(const View& view) {
  std::string text = "[";
  for (int dim = 0; dim < view.dims; ++dim) text += concat(dim > 0 ? ", " : "", view.shape[dim]);
  return text + "]";
}

void require_shape(std::string_view name, const View& view, std::initializer_list<Index> shape) {
  const View wanted = View::dense(nullptr, view.type, shape);
  if (view.dims != wanted.dims || view.shape != wanted.shape) {
    refuse(name, " must have shape ", describe_shape(wanted), ", not ", describe_shape(view));
  }
}

void require_float(std::string_view name, const View& view) {
  require(view.type == DType::kBf16 || view.type == DType::kF32, name, " must be bfloat16 or float32, not ",
          name_of(view.type));
}

void require_dense(std::string_view name, const View& view, DType type, std::initializer_list<Index> shape) {
  require_shape(name, view, shape);
  require(view.type == type, name, " must be ", name_of(type), ", not ", name_of(view.type));
  require(view.is_dense(), name, " must be contiguous");
}

}  // namespace kt
