#include "moe/sweep.h"

namespace kt {

// The other stages keep a panel's sums in the thread's tiles, and finish it at once.
Sweep::Sweep(const Streaming& stage, const Task& task) : stage_(&stage), task_(&task) {
  if (!stage.makes_hidden()) return;
  parts_ = depth_parts(weights().kernels(), task.rows.size(), weights().slice_panels(task.pool).size() * kPanel);
}

std::span<const Projection> Sweep::projections() const {
  return parts_ == 1 ? stage_->projections : stage_->projections.subspan(number_ / parts_, 1);
}

Strip Sweep::strip(Projection projection, Index panel) const {
  const Strip whole = weights().strip(task_->pool, task_->item, projection, stage_->direction, panel);
  return parts_ == 1 ? whole : whole.part(number_ % parts_, parts_);
}

Strip Sweep::strip_after(Projection projection, Index panel, TaskStream& tasks) const {
  if (projection != projections().back()) return strip(projections().back(), panel);
  if (panel + 1 < task_->panels.end) return strip(projections().front(), panel + 1);
  Sweep next = *this;
  if (!next.advance()) {
    const Task* task = tasks.peek();
    if (task == nullptr) return {};
    next = Sweep(*stage_, *task);
  }
  return next.strip(next.projections().front(), next.task().panels.begin);
}

bool Sweep::advance() { return parts_ > 1 && ++number_ < parts_ * std::ssize(stage_->projections); }

}  // namespace kt
