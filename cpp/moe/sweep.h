#pragma once

#include <span>

#include "runtime/tasks.h"
#include "weights/expert_weights.h"

namespace kt {

// Whether the product's columns are the hidden dimension's, rather than the intermediate one's.
inline bool makes_hidden(Projection projection, Direction direction) {
  return (projection == kDown) == (direction == Direction::kForward);
}

// What a stage that streams weights multiplies by.
struct Streaming {
  const ExpertWeights& weights;
  std::span<const Projection> projections;
  Direction direction;

  bool makes_hidden() const { return kt::makes_hidden(projections.front(), direction); }
};

// A task sweeps over its panels once with all projections, or once for each of their `depth_parts`. The sums come in
// the same order either way.
class Sweep {
 public:
  // The task's first.
  Sweep(const Streaming& stage, const Task& task);

  const Task& task() const { return *task_; }
  const ExpertWeights& weights() const { return stage_->weights; }
  std::span<const Projection> projections() const;
  bool starts_depth() const { return number_ % parts_ == 0; }
  bool ends_depth() const { return number_ % parts_ == parts_ - 1; }
  Strip strip(Projection projection, Index panel) const;
  // What the thread needs next.
  Strip strip_after(Projection projection, Index panel, TaskStream& tasks) const;
  // False if this was the last.
  bool advance();

 private:
  const Streaming* stage_;
  const Task* task_;
  Index parts_ = 1;
  Index number_ = 0;
};

}  // namespace kt
