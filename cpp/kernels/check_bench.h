#pragma once

#include <cmath>
#include <vector>

#include "kernels/portable/tier.h"

namespace kt::check {

// Gives one tier its inputs, and keeps all of them, since some are written. Every tier gets the same values.
class Bench {
 public:
  explicit Bench(const Kernels& kernels) : kernels(kernels) {}

  // Multiples of 1/32 from -4 to 4: BF16 holds them, and FP32 sums their products exactly, in any order.
  Rows matrix(DType type, Index rows, Index columns) {
    std::vector<float> values(rows * columns);
    for (float& value : values) value = static_cast<float>(next_byte() - 128) / 32;
    const Rows result{allocate(type, rows * columns), type, columns};
    kPortableKernels.copy({values.data(), DType::kF32, columns}, result, rows, columns, columns, 1);
    return result;
  }

  float* floats(Index count) { return matrix(DType::kF32, 1, count).row<float>(0); }
  Bf16* bf16s(Index count) { return matrix(DType::kBf16, 1, count).row<Bf16>(0); }

  // Each from `least` to `least + mask`.
  std::byte* bytes(Index count, int mask = 0xff, int least = 0) {
    auto* result = static_cast<std::byte*>(allocate(DType::kU8, count));
    for (Index i = 0; i < count; ++i) result[i] = static_cast<std::byte>(least + (next_byte() & mask));
    return result;
  }

  bool agrees_with(const Bench& other, float tolerance) const {
    for (std::size_t m = 0; m < matrices_.size(); ++m) {
      for (Index i = 0; i < matrices_[m].count; ++i) {
        const float wanted = other.matrices_[m].at(i);
        if (!(std::abs(matrices_[m].at(i) - wanted) <= tolerance * (1 + std::abs(wanted)))) return false;
      }
    }
    return true;
  }

  const Kernels& kernels;
  Prefetcher nothing;

 private:
  struct Matrix {
    DType type;
    Index count;
    std::vector<float> memory;

    float at(Index i) const {
      if (type == DType::kU8) return reinterpret_cast<const std::uint8_t*>(memory.data())[i];
      return type == DType::kBf16 ? to_float(reinterpret_cast<const Bf16*>(memory.data())[i]) : memory[i];
    }
  };

  void* allocate(DType type, Index count) {
    return matrices_.emplace_back(Matrix{type, count, std::vector<float>(count)}).memory.data();
  }

  int next_byte() {
    state_ = state_ * 1664525 + 1013904223;
    return static_cast<int>(state_ >> 24);
  }

  std::vector<Matrix> matrices_;
  std::uint32_t state_ = 1;
};

}  // namespace kt::check
