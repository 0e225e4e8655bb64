// What a client asks of the matrix-product layer.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>

#include "quant/matrix.h"

namespace kt {

// The most rows that meet a panel of B at once.
inline constexpr Index kRowBlock = 256;
inline constexpr Index kMaxTerms = 5;
inline constexpr Index kMaxOutputs = 2;

// One A B. A is BF16 or FP32, and may have an index; B picks the columns of A that its slice covers.
struct Term {
  Rows a;
  Matrix b;
  Direction direction = Direction::kForward;
  Index output = 0;             // which of the product's results it is added to
  const float* bias = nullptr;  // padded to whole panels; only for an output's first term

  // Whether A's rows go on, with finite values, to the depth that the kernels read. If not, they may have to be copied.
  bool a_is_padded = false;
  // A is given with a row for each step of the depth, and that row is multiplied by a_scale x a_weights[step].
  bool a_is_transposed = false;
  float a_scale = 1;
  const float* a_weights = nullptr;

  // Dropout: of an A that is not transposed, of a plain B going backward, and of the term itself.
  DropMask a_mask{};
  DropMask b_mask{};
  DropMask mask{};

  // Whether A is its rows as they are given.
  bool has_plain_a() const { return !a_is_transposed && a_mask.row_keys == nullptr; }
};

// The three products of a linear layer with weights W.
inline Term x_wt(Rows x, const Matrix& w) { return {.a = x, .b = w, .direction = Direction::kForward}; }
inline Term dy_w(Rows dy, const Matrix& w) { return {.a = dy, .b = w, .direction = Direction::kBackward}; }
// `x` is plain, with a row for each row of `dy`.
inline Term dyt_x(Rows dy, const Matrix& x) {
  return {.a = dy, .b = x, .direction = Direction::kBackward, .a_is_transposed = true};
}

// The columns that A has, if it is not padded.
inline Index unpadded_depth(const Term& term) {
  return term.direction == Direction::kForward ? term.b.in() : term.b.out();
}

// Finished FP32 sums: some rows of one panel, for each output. Unless the product has its own `c`, their stride is
// kPanel, and they last only for the call.
struct Tile {
  Range rows;
  Index panel;
  std::array<Rows, kMaxOutputs> sums;

  // Writes the first output to its place in a result of this width, or in the transpose of one.
  void write(const Kernels& kernels, Rows result, Index width, bool transposes = false, float scale = 1) const {
    const Index column = panel * kPanel;
    const Index columns = lesser(kPanel, width - column);
    if (transposes) return kernels.transpose(sums[0], result.from(column, rows.begin), rows.size(), columns);
    kernels.copy(sums[0], result.from(rows.begin, column), rows.size(), columns, columns, scale);
  }
};

// The first term of the product that this thread will run next. Without panels, there is none.
struct Upcoming {
  Matrix b;
  Direction direction = Direction::kForward;
  Range panels{};
};

// Each output is the sum of its terms, in their order. Shallow terms, such as adapters', should come last.
struct Product {
  std::span<const Term> terms;
  Index rows;
  Index width;   // of the whole result. Columns are computed up to the next kWidthMultiple.
  Range panels;  // those to compute
  // Where these rows are part of a larger product, that one's rows. They alone pick the arithmetic, so the bits do not
  // depend on how rows and panels are shared out.
  Index all_rows = rows;
  Rows c{};  // FP32, for the whole width of the only output
  bool accumulate = false;
  std::function<void(const Tile&)> epilogue{};
  // Asked as late as possible, to prefetch.
  std::function<Upcoming()> upcoming{};
};

inline Index output_count(const Product& product) {
  return std::ranges::max(product.terms, {}, &Term::output).output + 1;
}

}  // namespace kt
