// What the parts of the scan share: sizes, scratch and kernels.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/dense.h"
#include "kernels/scan.h"

namespace kt::scan {

// Tokens that one set of matrix products serves. The work inside a chunk grows with this, and the passes over the state
// shrink.
inline constexpr Index kChunk = 32;

using PerToken = std::array<float, kChunk>;

// Of one slice: a key head, and `group` value heads that share it.
struct HeadShape {
  Index key = 0;
  Index value = 0;
  Index group = 0;
  Index taps = 0;
  bool corrects = true;            // the delta rule, which reads the state with its keys too
  bool decays_by_channel = false;  // KDA

  Index values() const { return group * value; }
  // The convolution's: query, key, then the values.
  Index channels() const { return 2 * key + values(); }
};

// Hands out one thread's scratch. Without memory it only counts.
class Arena {
 public:
  explicit Arena(float* memory = nullptr) : memory_(memory) {}

  // Rows lie an odd number of cache lines apart, so that a column spreads over all of a cache's sets.
  Block block(Index rows, Index columns) {
    const Index stride = round_up(columns, kWidthMultiple) | kWidthMultiple;
    float* const data = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += rows * stride;
    return {data, rows, columns, stride};
  }

  Index used() const { return used_; }

 private:
  float* memory_;
  Index used_ = 0;
};

inline Scaled scaled(const Block& block, const float& scale) { return {block, &scale, 0}; }

inline Scaled by_rows(const Block& block, const PerToken& scales) { return {block, scales.data()}; }

inline Scaled unscaled(const Block& block) {
  static constexpr float kOne = 1;
  return scaled(block, kOne);
}

// The transpose of a lower triangle with the tokens in reverse order, which is a lower triangle again.
inline Block reversed_transpose(const Block& square) { return square.upside_down().transposed().upside_down(); }

// What the parts of one thread's scan share: a tier's algebra and its kernels that move data, the sizes, and the
// scratch.
class Toolkit : public Algebra {
 public:
  Toolkit(const Kernels& tier, const HeadShape& shape, Arena& arena)
      : Algebra(*tier.dense->scan), tier_(tier), shape_(shape), arena_(arena) {}

  const HeadShape& shape() const { return shape_; }
  Block block(Index rows, Index columns) const { return arena_.block(rows, columns); }

  void multiply(const Block& a, const Block& b, const Block& to, const Scaled& base = {}) const {
    Algebra::multiply(a, b, to, base, next_rows_);
  }
  NextRows& next_rows() const { return next_rows_; }

  void read(Rows from, const Block& to) const { tier_.copy(from, to.as_rows(), to.rows, to.columns, to.columns, 1); }
  void write(const Block& from, Rows to) const {
    tier_.copy(from.as_rows(), to, from.rows, from.columns, from.columns, 1);
  }
  // Zeroes `to` if `from` has no data.
  void read_or_clear(Rows from, const Block& to) const {
    if (from.data != nullptr) return read(from, to);
    for (Index row = 0; row < to.rows; ++row) std::fill_n(to.row(row), to.columns, 0.0F);
  }
  void clear(const Block& block) const { read_or_clear({}, block); }
  void add_to(const Block& from, const Block& to) const { add(unscaled(to), unscaled(from), to); }
  // These two take a caller's matrix that is the block's transpose.
  void read_transposed(Rows from, const Block& to) const { tier_.transpose(from, to.as_rows(), to.columns, to.rows); }
  void write_transposed(const Block& from, Rows to) const {
    tier_.transpose(from.as_rows(), to, from.rows, from.columns);
  }
  // Returns the corner of `to` that it filled.
  Block transpose(const Block& from, const Block& to) const {
    write_transposed(from, to.as_rows());
    return to.corner(from.columns, from.rows);
  }

 private:
  const Kernels& tier_;
  HeadShape shape_;
  Arena& arena_;
  mutable NextRows next_rows_;  // only a hint
};

// Scales each row to `length`, as x * length / sqrt(x . x + epsilon).
struct RowNorm {
  float length;
  float epsilon;

  // `factors` gets what each row was multiplied by.
  void forward(const Toolkit& kit, const Block& from, const Block& to, PerToken& factors) const {
    kit.dots(from, from, factors.data());
    for (Index i = 0; i < from.rows; ++i) factors[i] = length / std::sqrt(factors[i] + epsilon);
    kit.add(by_rows(from, factors), {}, to);
  }

  void backward(const Toolkit& kit, const Block& normalised, const PerToken& factors, const Block& grad,
                const Block& to) const {
    PerToken along{};
    kit.dots(grad, normalised, along.data());
    for (Index i = 0; i < grad.rows; ++i) along[i] *= -factors[i] / (length * length);
    kit.add(by_rows(grad, factors), by_rows(normalised, along), to);
  }
};

}  // namespace kt::scan
