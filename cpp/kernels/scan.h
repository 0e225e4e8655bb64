// The micro-kernels of the recurrent layers' scan: FP32 algebra on small matrices that stay in a core's caches.
#pragma once

#include "base/pages.h"
#include "kernels/table.h"

namespace kt::scan {

// Kernels work on whole vectors: they round `columns` up to kWidthMultiple, and the stride must leave room for that.
// What they write past the last column means nothing.
struct Block {
  float* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;  // zero repeats one row
  Index step = 1;    // between columns. Only the left side of `multiply` and `solve` may have another

  KT_INLINE float* row(Index i) const { return data + i * stride; }
  KT_INLINE float& at(Index i, Index j) const { return data[i * stride + j * step]; }

  KT_INLINE Block down(Index first, Index count) const { return {row(first), count, columns, stride, step}; }
  KT_INLINE Block across(Index first, Index count) const { return {data + first * step, rows, count, stride, step}; }
  KT_INLINE Block corner(Index height, Index width) const { return {data, height, width, stride, step}; }
  KT_INLINE Block transposed() const { return {data, columns, rows, step, stride}; }
  KT_INLINE Block upside_down() const { return {row(rows - 1), rows, columns, -stride, step}; }
  KT_INLINE Block repeated(Index count) const { return {data, count, columns, 0, step}; }

  KT_INLINE Rows as_rows() const { return {data, DType::kF32, stride}; }
};

// Row i of `block` times `scales[i * step]`. The default is zero.
struct Scaled {
  Block block{};
  const float* scales = nullptr;
  Index step = 1;
};

// The rows of the callers' tensors that the next chunk reads or writes. A head's part of a row is too short for the
// hardware to prefetch, so each tile of a product fetches one.
class NextRows {
 public:
  KT_INLINE void clear() { count_ = 0; }

  KT_INLINE void push(Rows rows, Index count, Index columns) {
    const Index size = size_of(rows.type);
    if (count > 0 && count_ < kCapacity) {
      spans_[count_++] = {static_cast<const std::byte*>(rows.data), rows.stride * size, columns * size, count};
    }
  }

  KT_INLINE void fetch() {
    if (count_ == 0) return;
    Span& span = spans_[count_ - 1];
    const std::byte* const row = span.first + --span.rows * span.stride;
    for (Index offset = 0; offset < span.bytes; offset += kCacheLine) prefetch_to_l2(row + offset);
    if (span.rows == 0) --count_;
  }

 private:
  static constexpr int kCapacity = 7;

  struct Span {
    const std::byte* first;
    Index stride;
    Index bytes;
    Index rows;
  };

  Span spans_[kCapacity]{};
  int count_ = 0;
};

enum class Gate : std::uint8_t { kSilu, kSigmoid };

// `to` gives the shape, and may be any operand that is read element by element. `add` and `times` go down the rows, so
// an operand that begins one row above `to` gives running sums or products.
struct Algebra {
  // to = a b + base
  void (*multiply)(const Block& a, const Block& b, const Block& to, const Scaled& base, NextRows& next);
  // values = (I + lower)^-1 values. Only what lies below the diagonal of `lower` is read.
  void (*solve)(const Block& lower, const Block& values);
  // to = a + b
  void (*add)(const Scaled& a, const Scaled& b, const Block& to);
  // to = a * b, element by element, plus its old value if `accumulate`.
  void (*times)(const Block& a, const Block& b, const Block& to, bool accumulate);
  // to[i] = a[i] . b[i]. The columns must be whole vectors.
  void (*dots)(const Block& a, const Block& b, float* to);
  // The sum of those.
  float (*dot)(const Block& a, const Block& b);
  // to[i] = the sum over j of taps[j] * from[i + j]
  void (*filter)(const Block& from, const Block& taps, const Block& to);
  // In place. `derivatives` is written too, unless it is empty.
  void (*activate)(Gate gate, const Block& values, const Block& derivatives);
  // The same for log(1 + e^x).
  void (*softplus)(const Block& values, const Block& derivatives);
  // In place, for values up to 88.
  void (*exponentiate)(const Block& values);

  // These two are products in which every column has decays of its own. They multiply the decays up, row by row, and so
  // are exact however small those are.
  //
  // `probes` has n queries above n keys, and so has `to`. With w the key j times decays[j + 1] ... decays[i], to[i, j]
  // is query i . w and to[n + i, j] is key i . w, for j <= i. `decayed` gets the w of the last i.
  void (*decayed_dots)(const Block& probes, const Block& decays, const Block& decayed, const Block& to);
  // to[i] += the sum over j < i of lower[i, j] b[j] * decays[j] ... decays[i - 1]. `lower` may have any step.
  void (*decayed_multiply)(const Block& lower, const Block& b, const Block& decays, const Block& to);
};

}  // namespace kt::scan
