// A trial runs one kernel on small inputs. It runs once on the tier in question, and once on the portable tier.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "kernels/table.h"

namespace kt::check {

inline constexpr DType kFloatTypes[] = {DType::kBf16, DType::kF32};
// Each takes every width of vector and a single lane.
inline constexpr Index kOddRows = 29;
inline constexpr Index kOddColumns = 61;

// For results that are inexact, and may be rounded to BF16 on one side only.
inline constexpr float kBf16Step = 1.0F / 128;

// Gives one tier its inputs, and keeps all of them, since some are written. Every tier gets the same values.
class Bench {
 public:
  explicit Bench(const Kernels& kernels) : kernels(kernels) {}

  // Multiples of 1/32 from -4 to 4: BF16 holds them, and FP32 sums their products exactly, in any order.
  Rows matrix(DType type, Index rows, Index columns) {
    const Index count = rows * columns;
    Matrix& matrix = matrices_.emplace_back(Matrix{type, count, std::vector<float>(count)});
    const Rows result{matrix.memory.data(), type, columns};
    for (Index i = 0; i < count; ++i) {
      const float value = static_cast<float>(next_byte() - 128) / 32;
      if (type == DType::kBf16) {
        result.row<Bf16>(0)[i] = to_bf16(value);
      } else {
        result.row<float>(0)[i] = value;
      }
    }
    return result;
  }

  float* floats(Index count) { return matrix(DType::kF32, 1, count).row<float>(0); }
  Bf16* bf16s(Index count) { return matrix(DType::kBf16, 1, count).row<Bf16>(0); }

  // Each from `least` to `least + mask`.
  std::byte* bytes(Index count, int mask = 0xff, int least = 0) {
    Matrix& matrix = matrices_.emplace_back(Matrix{DType::kU8, count, std::vector<float>(ceil_div(count, 4))});
    auto* result = reinterpret_cast<std::byte*>(matrix.memory.data());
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

  int next_byte() {
    state_ = state_ * 1664525 + 1013904223;
    return static_cast<int>(state_ >> 24);
  }

  std::vector<Matrix> matrices_;
  std::uint32_t state_ = 1;
};

// A call takes at most one argument from the bench outside braces, since only braces fix the order of evaluation. In
// place of a kernel that the tier lacks, a trial computes the same with others.
struct Trial {
  const char* kernel;
  void (*run)(Bench&);
  float tolerance = 0;
};

std::span<const Trial> product_trials();
std::span<const Trial> row_trials();

}  // namespace kt::check
