#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <vector>

#include "gemm/shallow_product.h"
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
  void add(Projection projection, const StackGradients& targets, const RowSource& grad_out, const RowSource& input) {
    const Index count = pass_.inputs.trained.count();
    const Index out = pass_.shape.out(projection);
    const View& target = targets.update != nullptr ? pass_.inputs.trained.stacks[projection].weights : targets.weights;
    if (count == 0) return;

    // All is allocated before anything is written, so that a refusal leaves the weights as they were.
    bool may_span_waves = false;
    for (Index place = 0; place < count; ++place)
      may_span_waves |= pass_.routing.rows_of_expert(pass_.inputs.trained.id(place)).size() > kRowBlock;
    const auto add_gradient = [&](const View& to, const AdamWStep* update, const RowSource& right, Index width) {
      const Buffer carry = may_span_waves ? Buffer(out * round_up(width, kPanel) * size_of(DType::kF32)) : Buffer();
      gradients_.push_back({projection, to, update, grad_out, right, width, carry});
    };
    if (target) add_gradient(target, targets.update, input, pass_.shape.in(projection));
    if (const View& bias = targets.bias) {
      static Bf16 one = to_bf16(1);
      const View column{bias.data, bias.type, 3, {count, out, 1}, {bias.stride[0], bias.stride[1], 1}};
      add_gradient(column, nullptr, [](Index) { return Rows{&one, DType::kBf16}; }, 1);
    }
    if (targets.update != nullptr && kStripRows * strip_row_bytes(target) > strip_bytes_) {
      strip_bytes_ = kStripRows * strip_row_bytes(target);
      strips_ = Buffer((std::ssize(pass_.lease.plan().threads) + 1) * strip_bytes_);
    }
  }

  // After the last use of the wave's weights.
  void accumulate_wave() {
    segments_ = pass_.wave().segments;
    std::erase_if(segments_, [this](const Segment& segment) {
      return pass_.weights.place_of(segment.expert) == CallWeights::kFrozen;
    });
    // The longest first, so that threads finish together.
    std::ranges::stable_sort(segments_, std::greater(), [](const Segment& segment) { return segment.rows.size(); });
    run_segments("backward.weights");
  }

  // An expert without rows has a gradient of zero.
  void finish() {
    segments_.clear();
    for (Index place = 0; place < pass_.inputs.trained.count(); ++place) {
      const Index expert = pass_.inputs.trained.id(place);
      if (const Range rows = pass_.routing.rows_of_expert(expert); rows.size() == 0)
        segments_.push_back({expert, rows});
    }
    run_segments("backward.idle");
  }

 private:
  // For an expert with many rows, whose input is packed again for each strip.
  static constexpr Index kStripRows = 4 * ShallowProduct::kStripRows;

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
  void run_segments(const char* stage) {
    constexpr Index kTasksPerThread = 8;
    const Index items = std::ssize(segments_) * std::ssize(gradients_);
    if (items == 0) return;
    const Index parts = ceil_div(kTasksPerThread * std::ssize(pass_.lease.plan().threads), items);
    Queues queues(1);
    for (Index item = 0; item < items; ++item) {
      const Index out = gradient_of({.item = item}).target.shape[1];
      const Index step = round_up(ceil_div(out, parts), kStripRows);
      for (Index row = 0; row < out; row += step)
        queues[0].push_back({.item = item, .rows = {row, lesser(row + step, out)}});
    }
    std::atomic<Index> strips_taken = 0;
    pass_.lease.run(stage, queues, [&](Worker& worker) {
      Gemm gemm(pass_.kernels, worker);
      std::byte* const scratch = strips_.as<std::byte>() + strips_taken++ * strip_bytes_;
      while (const Task* task = worker.tasks.take()) run(gemm, *task, scratch);
    });
  }

  static Index strip_row_bytes(const View& target) { return odd_lines(target.shape[2] * size_of(target.type)); }
  const Gradient& gradient_of(const Task& task) const { return gradients_[task.item % std::ssize(gradients_)]; }
  const Segment& segment_of(const Task& task) const { return segments_[task.item / std::ssize(gradients_)]; }

  void run(Gemm& gemm, const Task& task, std::byte* scratch) const {
    const Gradient& gradient = gradient_of(task);
    const auto [expert, rows] = segment_of(task);
    const Range all = pass_.routing.rows_of_expert(expert);
    Term term;
    std::optional<ShallowProduct> shallow;
    if (rows.size() > 0) {
      term =
          dyt_x(gradient.grad_out(rows.begin), Matrix::plain(gradient.input(rows.begin), rows.size(), gradient.width));
      if (gradient.projection == kDown) term.a_weights = pass_.routing.weight_of_row() + rows.begin;
      if (rows.size() == all.size() && ShallowProduct::suits(pass_.kernels, term.b))
        shallow.emplace(pass_.kernels, gemm.worker(), term);
    }

    const Index size = size_of(gradient.target.type);
    const Index step = shallow ? ShallowProduct::kStripRows : kStripRows;
    for (Index first = task.rows.begin; first < task.rows.end; first += step) {
      const Range outs{first, lesser(first + step, task.rows.end)};
      const Rows target = gradient.target.matrix(pass_.weights.place_of(expert)).from(first);
      const Rows strip =
          gradient.update != nullptr ? Rows{scratch, target.type, strip_row_bytes(gradient.target) / size} : target;
      if (shallow) {
        shallow->run(outs, strip, soon_written(gradient, target, outs));
      } else if (rows.size() > 0) {
        multiply(gemm, task, term, outs, strip);
      } else {
        for (Index row = 0; row < outs.size(); ++row) std::memset(strip.from(row).data, 0, gradient.width * size);
      }
      for (Index row = 0; gradient.update != nullptr && rows.end == all.end && row < outs.size(); ++row)
        gradient.update->run_row(target.from(row).data, strip.from(row).data);
    }
  }

  // This strip's weights and moments, or the next strip of a gradient.
  static Blocks soon_written(const Gradient& gradient, Rows target, Range outs) {
    if (target.stride != gradient.width) return {};
    const auto* first = static_cast<const std::byte*>(target.data);
    const Index bytes = outs.size() * gradient.width * size_of(target.type);
    if (gradient.update == nullptr) return {first + bytes, 0, bytes, 1};
    return {first, gradient.update->codes_of(first) - first, bytes, 2};
  }

  void multiply(Gemm& gemm, const Task& task, Term term, Range outs, Rows strip) const {
    const Gradient& gradient = gradient_of(task);
    const Range rows = segment_of(task).rows;
    const Range all = pass_.routing.rows_of_expert(segment_of(task).expert);
    term.a = term.a.from(0, outs.begin);
    const auto write = [&](const Tile& tile) {
      if (rows.end == all.end) tile.write(pass_.kernels, strip, gradient.width);
    };
    const Rows carry{gradient.carry.as<float>(), DType::kF32, round_up(gradient.width, kPanel)};
    gemm.run({.terms = {&term, 1},
              .rows = outs.size(),
              .width = gradient.width,
              .panels = term.b.in_blocks(),
              .c = rows.size() < all.size() ? carry.from(outs.begin) : Rows(),
              .accumulate = rows.begin > all.begin,
              .epilogue = std::cref(write)});
  }

  Pass& pass_;
  std::vector<Gradient> gradients_;
  std::vector<Segment> segments_;
  Index strip_bytes_ = 0;
  Buffer strips_;  // one for each thread
};

}  // namespace kt
