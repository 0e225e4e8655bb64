#pragma once

#include <vector>

#include "moe/pass.h"

namespace kt {

// The gradients of the trained experts' own weights. Each is a sum over an expert's rows:
//
//   grad W = grad_out^T x input,    grad bias = grad_out^T x ones
//
// A task owns whole rows of one gradient, a strip at a time, and adds the expert's rows in order. A strip that goes
// into an update lives in its thread's scratch, and never reaches memory as a whole.
class WeightGradients {
 public:
  explicit WeightGradients(Pass& pass) : pass_(pass) {}

  // The down projection's `grad_out` is multiplied by the routing weight, which the others already hold.
  void add(Projection projection, const StackGradients& targets, const RowSource& grad_out, const RowSource& input);

  // After the last use of the wave's weights.
  void accumulate_wave();
  // An expert without rows has a gradient of zero.
  void finish();

 private:
  struct Gradient {
    Projection projection;
    View target;  // [trained experts, out, width]: the gradient, or the weights that `update` changes
    const AdamWStep* update;
    RowSource grad_out;
    RowSource input;
    Index width;
    Buffer carry;  // FP32 [out][width in whole panels], for an expert that continues in the next wave
  };

  // A task's `rows` are those of the gradient, and its `item` gives the gradient and one of `segments_`.
  void run_segments(const char* stage);
  const Gradient& gradient_of(const Task& task) const { return gradients_[task.item % std::ssize(gradients_)]; }
  const Segment& segment_of(const Task& task) const { return segments_[task.item / std::ssize(gradients_)]; }
  void run(Gemm& gemm, const Task& task, std::byte* scratch) const;
  static Blocks soon_written(const Gradient& gradient, Rows target, Range outs);
  void multiply(Gemm& gemm, const Task& task, Term term, Range outs, Rows strip) const;

  Pass& pass_;
  std::vector<Gradient> gradients_;
  std::vector<Segment> segments_;
  Index strip_bytes_ = 0;
  Buffer strips_;  // one for each thread
};

}  // namespace kt
