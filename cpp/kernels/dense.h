// A tier's kernels for the layers around the experts. Their products go through `Kernels::multiply`.
#pragma once

#include "kernels/table.h"

namespace kt {

// Attention's tiles are FP32, with a row for each key and a column for each of kPanel queries. A softmax then runs down
// the columns, and needs no sum across a vector. Its arrays have a value for each column, and its logarithms base 2.

// Query i sees the keys from begin[i] to end[i], less those that are not `present`.
struct ScoreMask {
  const std::int32_t* begin;
  const std::int32_t* end;
  const std::uint8_t* present;  // for each of all keys, or null
};

// One more block of keys in a running softmax.
struct SoftmaxStep {
  const float* scores;  // tile
  Index keys;           // even
  float scale;          // positive; from a score to its exponent
  float* maxima;        // finite, and no more than a few units below the largest exponent so far
  float* sums;          // of 2 ^ (exponent - maximum)
  Bf16* weights;        // a panel, which gets this block's terms of the sums
  float* factors;       // get what earlier terms must be multiplied by
};

struct SoftmaxGradient {
  const float* scores;        // tile
  const float* grad_weights;  // tile
  Index keys;                 // even
  float scale;                // as in forward
  float grad_scale;           // multiplies the scores' gradient
  const float* log_sums;
  const float* deltas;  // output . its gradient
  Rows weights;         // these two are written, in the operand type
  Rows grad_scores;
  Bf16* grad_panel;  // gets the scores' gradient too
};

// y = weights x / sqrt(mean(x^2) + epsilon), for each row. All rows have one type.
struct Normalising {
  Rows x;
  const float* weights;
  float epsilon;
  Index rows;
  Index columns;
  Rows result;  // y, or with `grad_y` the gradient of x
  Rows grad_y{};
};

// silu(min(gate, limit)) x clamp(up, -limit, limit), along a row.
struct Swiglu {
  const Bf16* gate;
  const Bf16* up;
  float limit;
  Index columns;
  Bf16* hidden;               // with `grad_gate`, this is the result's gradient, and is read
  Bf16* grad_gate = nullptr;  // these two are written
  Bf16* grad_up = nullptr;
};

// `count` BF16 rows, and a weight for each of them in each row of a result. Without weights, each goes into its own.
struct MixedRows {
  const float* weights = nullptr;
  Rows rows{};
  Index count = 0;
};

// The sum of two such terms, in BF16.
struct Mixing {
  MixedRows terms[2];
  Index rows;
  Index columns;
  Rows result;
};

// The mean of some BF16 rows, each times the sigmoid of its gate, element by element.
struct GatedMean {
  Rows values;
  Rows gates;
  Index rows;
  Index columns;
  Bf16* mean;          // with `grad_values`, this is the mean's gradient, and is read
  Rows grad_values{};  // these two are written
  Rows grad_gates{};
};

// All but the FP32 bias are BF16.
struct PooledRows {
  Rows values{};
  Rows gates{};
  Rows bias{};
  Rows grad_values{};  // these two are written, if they are given
  Rows grad_gates{};
};

// The mean of the rows of `count` parts, weighted in each column by the softmax of gate + bias.
struct Pooling {
  PooledRows parts[2];
  Index count;
  Index rows;  // of each part
  Index columns;
  Bf16* pooled;  // with `grad_values`, this is the mean's gradient, and is read
};

// Turns pair i of each row by one angle, and copies the columns after the pairs. Pair i is columns i and pairs + i, or
// on an interleaved side 2i and 2i + 1.
struct Rotating {
  Rows from;
  Rows to;  // of the same type
  const float* cosines;
  const float* sines;
  Index rows;
  Index pairs;
  Index columns;
  bool from_interleaved;
  bool to_interleaved;
};

// A row's softmax is over scale x logit, or with a cap over cap x tanh(scale x logit).
struct Scoring {
  Rows logits;  // one row
  Index columns;
  Index label;
  float scale;
  float cap;
  bool differentiates;  // whether the row is replaced by the gradient of weight x the label's log-probability
  float weight;
};

struct Score {
  float log_probability;
  float entropy;
  float mean_logit;  // scaled and capped
  Index best;        // the first column with the largest logit
};

// A few FP32 rows, and a plain BF16 or FP32 matrix that they multiply where it lies.
struct ThinTerm {
  Rows x;
  Rows matrix;
  Index depth = 0;
};

// Each term's matrix has a row for each column of the sums. A term without depth is absent.
struct ThinProduct {
  ThinTerm terms[2];
  Index rows;
  Index columns;
  Rows sums;  // FP32, overwritten
};

// Of values that have become 2 ^ (value - maximum). The maximum is finite, even if no value was.
struct Exponentials {
  float maximum;
  float sum;
};

namespace scan {
struct Algebra;
}

struct DenseKernels {
  // Hidden scores become minus infinity.
  void (*mask_scores)(float* scores, Range keys, const ScoreMask& mask);
  // The same with a word for each key, in which bit i says that query i sees it.
  void (*mask_scores_by_bits)(float* scores, Index keys, const std::uint64_t* seen);
  // False if every factor is one.
  bool (*softmax_step)(const SoftmaxStep& step);
  void (*softmax_gradient)(const SoftmaxGradient& gradient);
  void (*scale_columns)(float* tile, Index rows, const float* factors);
  // Of BF16 rows.
  void (*dot_rows)(Rows a, Rows b, Index rows, Index columns, float* dots);
  // Adds weights[r] x max(row r, 0) to the kPanel `totals`, for one row of the tile after the other.
  void (*add_rectified)(const float* tile, Index rows, const float* weights, float* totals);

  void (*swiglu)(const Swiglu& swiglu);
  void (*mix_rows)(const Mixing& mixing);
  void (*gated_mean)(const GatedMean& mean);
  void (*pool_rows)(const Pooling& pooling);
  void (*normalise)(const Normalising& normalising);
  void (*rotate)(const Rotating& rotating);
  Score (*score)(const Scoring& scoring);

  // These serve a few rows, for which packing a matrix would cost more than multiplying by it.
  void (*multiply_thin)(const ThinProduct& product);
  // Adds to FP32 `sums`. This term's matrix has a row for each step of the depth.
  void (*add_thin)(const ThinTerm& term, Index rows, Index columns, Rows sums);
  Exponentials (*exponentiate)(float* values, Index count);

  const scan::Algebra* scan;
};

}  // namespace kt
