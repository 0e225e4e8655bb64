#pragma once

#include <cstdint>
#include <vector>

#include "base/view.h"

namespace kt::test {

// Row-major values, whatever the layout of the tensor that they belong to.
using Values = std::vector<double>;

// The same numbers with every compiler and library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  Index below(Index limit);
  double uniform();
  // Roughly normal values that BF16 holds exactly, and the same in FP32's precision.
  Values bf16(Index count, double deviation = 1);
  Values floats(Index count, double deviation = 1);

 private:
  std::uint64_t state_;
};

enum class Layout : std::uint8_t {
  kDense,
  kPadded,         // a gap after every row
  kTransposed,     // the last two dimensions are swapped in memory
  kExpertFastest,  // as PEFT keeps B
};

// Owns a BF16 or FP32 tensor. It starts as NaN, as do its gaps and a margin on either side.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType type, const std::vector<Index>& shape, Layout layout = Layout::kDense);
  Tensor(DType type, const std::vector<Index>& shape, const Values& values, Layout layout = Layout::kDense);

  View view() const;
  Rows rows() const { return view().rows(); }
  template <class T>
  T* as() const {
    return static_cast<T*>(view().data);
  }

  Values values() const;
  // Whether nothing was written outside the tensor's own elements.
  bool surroundings_are_intact() const;

 private:
  std::vector<Index> offsets() const;

  View view_;
  std::vector<std::uint8_t> bytes_;
};

// Relative L2 error. It is infinite for a NaN, and for anything but zero where zero is wanted.
double relative_error(const Values& got, const Values& wanted);

}  // namespace kt::test
