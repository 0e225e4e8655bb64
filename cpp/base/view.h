#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "base/bf16.h"
#include "base/range.h"

namespace kt {

enum class DType : std::uint8_t { kBf16, kF32, kI64, kU8 };

KT_INLINE constexpr Index size_of(DType type) {
  if (type == DType::kBf16) return 2;
  if (type == DType::kU8) return 1;
  return type == DType::kF32 ? 4 : 8;
}

// Rows of adjacent elements, as kernels take them. Row i starts `stride * i` elements in, or `stride * index[i]`.
struct Rows {
  void* data = nullptr;
  DType type = DType::kF32;
  Index stride = 0;
  const std::int32_t* index = nullptr;

  template <class T>
  KT_INLINE T* row(Index i) const {
    return static_cast<T*>(data) + stride * (index != nullptr ? index[i] : i);
  }

  // The rows whose first element is this one's (first_row, first_column).
  KT_INLINE Rows from(Index first_row, Index first_column = 0) const {
    const Index offset = first_column + (index != nullptr ? 0 : first_row * stride);
    return {static_cast<std::byte*>(data) + offset * size_of(type), type, stride,
            index != nullptr ? index + first_row : nullptr};
  }
};

// A caller's tensor of up to three dimensions, with strides in elements. The default is "no tensor".
struct View {
  void* data = nullptr;
  DType type = DType::kF32;
  int dims = 0;
  std::array<Index, 3> shape{};
  std::array<Index, 3> stride{};

  static View dense(void* data, DType type, std::initializer_list<Index> shape);

  explicit operator bool() const { return dims != 0; }
  bool is_dense() const;
  bool has_unit_stride(int dim) const { return stride[dim] == 1 || shape[dim] <= 1; }

  // These two need a unit stride in the last dimension.
  Rows rows() const { return {data, type, stride[0]}; }
  Rows matrix(Index i) const {
    return {static_cast<std::byte*>(data) + i * stride[0] * size_of(type), type, stride[1]};
  }
};

std::string describe_shape(const View& view);

// Each throws std::invalid_argument, naming the tensor.
void require_shape(std::string_view name, const View& view, std::initializer_list<Index> shape);
void require_float(std::string_view name, const View& view);
void require_dense(std::string_view name, const View& view, DType type, std::initializer_list<Index> shape);

}  // namespace kt
