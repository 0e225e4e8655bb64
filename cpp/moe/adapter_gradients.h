#pragma once

#include <vector>

#include "moe/pass.h"

namespace kt {

// Every adapter gradient is a sum over an expert's rows of (scaled rank-wide values)^T x (wide values):
//
//   grad A   = scale (grad_out B)^T x dropout(input)
//   grad B^T = scale (dropout(input) A^T)^T x grad_out
//
// A task owns some columns of one expert's gradient, and adds the rows in order.
class AdapterGradients {
 public:
  explicit AdapterGradients(Pass& pass) : pass_(pass) {}

  // Does nothing for an empty `target`. `narrow` is FP32. For the down projection it is also multiplied by the routing
  // weight, which the other projections' gradients already hold.
  void add(Projection projection, bool is_b, const View& target, RowSource narrow, RowSource wide);

  void accumulate_wave();
  // Zeroes the experts that had no rows, or all of them, and writes strided targets back.
  void finish(bool zero_all);

 private:
  struct Gradient {
    Projection projection;
    bool is_b;
    Restrided target;
    RowSource narrow;
    RowSource wide;
    Index rank;
    Index width;
    Buffer carry;  // FP32 [rank][width in whole panels], for an expert that continues in the next wave
  };

  const Gradient& gradient_of(const Task& task) const { return gradients_[task.item % std::ssize(gradients_)]; }
  Matrix wide_of(const Task& task) const;
  void run(Gemm& gemm, const Task& task) const;

  Pass& pass_;
  std::vector<Gradient> gradients_;
};

}  // namespace kt
