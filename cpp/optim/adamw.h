// AdamW with 8-bit moments, and stochastic rounding where the weights are BF16.
//
// The bits depend on the seed, the step and each element's place, and not on threads or on the order of the rows.
#pragma once

#include "kernels/adamw.h"
#include "kernels/table.h"
#include "runtime/runtime.h"

namespace kt {

struct AdamWSettings {
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  Index step;  // from 1
  std::uint64_t seed;
};

// Dense bytes, all zero before the first step. Each row of the weights is cut into blocks of its own.
struct Moments {
  View codes;      // [rows, 2 x columns]
  View exponents;  // [rows, 2 x blocks in a row]
};

// One step of one matrix.
class AdamWStep {
 public:
  // `weights` are dense [rows, columns], BF16 or FP32.
  AdamWStep(const Kernels& kernels, const View& weights, const Moments& moments, const AdamWSettings& settings);

  // `gradients` are like the weights.
  void run(Runtime& runtime, const View& gradients) const;

  // Whether every row of a stack of matrices is a row of the weights.
  bool covers(const View& stack) const;
  // Only the row that starts at `weights`, on the calling thread.
  void run_row(const void* weights, const void* gradients) const;
  // That row's moments, to prefetch.
  const std::byte* codes_of(const void* weights) const;

 private:
  Index row_at(const void* weights) const;
  Index columns() const { return weights_.shape[1]; }
  Index row_bytes() const { return columns() * size_of(weights_.type); }
  Index blocks_in_row() const { return ceil_div(columns(), kMomentBlock); }
  void run_blocks(Index row, Range blocks, const void* row_gradients) const;

  AdamWKernel kernel_;
  View weights_;
  Moments moments_;
  AdamWFactors factors_;
};

}  // namespace kt
