#pragma once

#include <cstring>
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
  void add(Projection projection, bool is_b, const View& target, RowSource narrow, RowSource wide) {
    if (!target) return;
    const Index rank = target.shape[is_b ? 2 : 1];
    const Index width = target.shape[is_b ? 1 : 2];
    const bool may_span_waves = pass_.routing.rows() > kRowBlock;
    gradients_.push_back({projection, is_b, Restrided(target, target.type), std::move(narrow), std::move(wide), rank,
                          width,
                          may_span_waves ? Buffer(rank * round_up(width, kPanel) * size_of(DType::kF32)) : Buffer()});
  }

  void accumulate_wave() {
    const std::vector<Segment>& segments = pass_.wave().segments;
    const Index count = std::ssize(gradients_);
    std::vector<Task> items;
    for (Index segment = 0; segment < std::ssize(segments); ++segment) {
      for (Index index = 0; index < count; ++index) {
        items.push_back(
            {0, segment * count + index, segments[segment].rows, {0, ceil_div(gradients_[index].width, kPanel)}});
      }
    }
    const Cutting cutting{.workers = std::ssize(pass_.lease.plan().threads), .depth = kPanel, .split_rows = false};
    const auto estimate = [this](const Task& task, std::vector<Effort>& pieces) {
      pieces.push_back(
          product_effort(gradient_of(task).rank, task.rows.size(), task.panels.size() * kPanel, size_of(DType::kF32)));
    };
    pass_.for_each_task(
        "backward.adapters", {cut_tasks(items, cutting)}, [this](Gemm& gemm, const Task& task) { run(gemm, task); },
        estimate);
  }

  // Zeroes the experts that had no rows, or all of them, and writes strided targets back.
  void finish(bool zero_all) {
    Queues idle(1);
    for (Index expert = 0; expert < pass_.shape.experts && !gradients_.empty(); ++expert) {
      if (zero_all || pass_.routing.rows_of_expert(expert).size() == 0) idle[0].push_back({.item = expert});
    }
    const auto clear = [this](const Task& task) {
      for (const Gradient& gradient : gradients_) {
        const View& stack = gradient.target.view();
        const bool dense = stack.stride[1] == stack.shape[2];
        const Index bytes = (dense ? stack.shape[1] : 1) * stack.shape[2] * size_of(stack.type);
        for (Index row = 0; row < (dense ? 1 : stack.shape[1]); ++row)
          std::memset(stack.matrix(task.item).from(row).data, 0, bytes);
      }
    };
    pass_.lease.for_each("clear", idle, clear, [this](const Task& /*task*/, std::vector<Effort>& pieces) {
      for (const Gradient& gradient : gradients_)
        pieces.push_back({.bytes = gradient.rank * gradient.width * size_of(gradient.target.view().type)});
    });
    for (const Gradient& gradient : gradients_) gradient.target.scatter(pass_.lease, pass_.kernels);
  }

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

  Matrix wide_of(const Task& task) const {
    const Gradient& gradient = gradient_of(task);
    return Matrix::plain(gradient.wide(task.rows.begin), task.rows.size(), gradient.width);
  }

  void run(Gemm& gemm, const Task& task) const {
    const Gradient& gradient = gradient_of(task);
    const Index expert = pass_.wave().segments[task.item / std::ssize(gradients_)].expert;
    const Range all = pass_.routing.rows_of_expert(expert);
    Term term = dyt_x(gradient.narrow(task.rows.begin), wide_of(task));
    term.a_scale = pass_.adapters[gradient.projection].scale;
    if (gradient.projection == kDown) term.a_weights = pass_.routing.weight_of_row() + task.rows.begin;
    if (!gradient.is_b) term.b_mask = pass_.adapters.mask(gradient.projection, task.rows.begin);

    const Rows target = gradient.target.view().matrix(expert);
    const auto write = [&](const Tile& tile) {
      if (task.rows.end == all.end) tile.write(pass_.kernels, target, gradient.width, gradient.is_b);
    };
    const auto upcoming = [this, &gemm]() -> Upcoming {
      const Task* next = gemm.worker().tasks.peek();
      return next != nullptr ? Upcoming{wide_of(*next), Direction::kBackward, next->panels} : Upcoming();
    };
    const Rows carry{gradient.carry.as<float>(), DType::kF32, round_up(gradient.width, kPanel)};
    gemm.run({.terms = {&term, 1},
              .rows = gradient.rank,
              .width = gradient.width,
              .panels = task.panels,
              .c = task.rows.size() < all.size() ? carry : Rows(),
              .accumulate = task.rows.begin > all.begin,
              .epilogue = std::cref(write),
              .upcoming = upcoming});
  }

  Pass& pass_;
  std::vector<Gradient> gradients_;
};

}  // namespace kt
