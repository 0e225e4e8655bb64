#include "moe/weight_gradients.h"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace kt {
namespace {

// Enough to hide the packing of the input, and few enough that a strip stays in L2 beside it.
constexpr Index kStripRows = 96;

// An odd number of cache lines, so that the rows of a tile fall into different cache sets.
Index strip_row_bytes(const View& target) {
  return (ceil_div(target.shape[2] * size_of(target.type), kCacheLine) | 1) * kCacheLine;
}

}  // namespace

void WeightGradients::add(Projection projection, const StackGradients& targets, const Source& grad_out,
                          const Source& input) {
  const Index count = pass_.inputs.trained.count();
  const Index out = pass_.shape.out(projection);
  const View& target = targets.update != nullptr ? pass_.inputs.trained.stacks[projection].weights : targets.weights;
  if (count == 0) return;
  if (target) {
    gradients_.push_back({projection, target, targets.update, grad_out, input, pass_.shape.in(projection), {}});
  }
  if (const View& bias = targets.bias) {
    static Bf16 one = to_bf16(1);
    const View column{bias.data, bias.type, 3, {count, out, 1}, {bias.stride[0], bias.stride[1], 1}};
    gradients_.push_back(
        {projection, column, nullptr, grad_out, [](Index) { return Rows{&one, DType::kBf16}; }, 1, {}});
  }
  // All is allocated before anything is written, so that a refusal leaves the weights as they were.
  bool may_span_waves = false;
  for (Index place = 0; place < count; ++place)
    may_span_waves |= pass_.routing.rows_of_expert(pass_.inputs.trained.id(place)).size() > kRowBlock;
  for (Gradient& gradient : gradients_) {
    if (may_span_waves && gradient.projection == projection)
      gradient.carry = Buffer(out * round_up(gradient.width, kPanel) * size_of(DType::kF32));
  }
  if (targets.update != nullptr && kStripRows * strip_row_bytes(target) > strip_bytes_) {
    strip_bytes_ = kStripRows * strip_row_bytes(target);
    strips_ = Buffer((std::ssize(pass_.lease.plan().threads) + 1) * strip_bytes_);
  }
}

void WeightGradients::accumulate_wave() {
  segments_ = pass_.wave().segments;
  std::erase_if(segments_, [this](const Segment& segment) {
    return pass_.weights.place_of(segment.expert) == CallWeights::kFrozen;
  });
  // The longest first, so that threads finish together.
  std::ranges::stable_sort(segments_, std::greater(), [](const Segment& segment) { return segment.rows.size(); });
  run_segments("backward.weights");
}

void WeightGradients::finish() {
  segments_.clear();
  for (Index place = 0; place < pass_.inputs.trained.count(); ++place) {
    const Index expert = pass_.inputs.trained.id(place);
    if (const Range rows = pass_.routing.rows_of_expert(expert); rows.size() == 0) segments_.push_back({expert, rows});
  }
  run_segments("backward.idle");
}

void WeightGradients::run_segments(const char* stage) {
  Queues queues(1);
  for (Index item = 0; item < std::ssize(segments_) * std::ssize(gradients_); ++item) {
    const Gradient& gradient = gradient_of({.item = item});
    const Index out = gradient.target.shape[1];
    for (Index row = 0; row < out; row += kStripRows)
      queues[0].push_back({0, item, {row, lesser(row + kStripRows, out)}, {0, ceil_div(gradient.width, kPanel)}});
  }
  std::atomic<Index> strips_taken = 0;
  pass_.lease.run(stage, queues, [&](Worker& worker) {
    Gemm gemm(pass_.kernels, worker);
    std::byte* const scratch = strips_.as<std::byte>() + strips_taken++ * strip_bytes_;
    while (const Task* task = worker.tasks.take()) run(gemm, *task, scratch);
  });
}

Matrix WeightGradients::input_of(const Task& task) const {
  const Range rows = segment_of(task).rows;
  return Matrix::plain(gradient_of(task).input(rows.begin), rows.size(), gradient_of(task).width);
}

void WeightGradients::run(Gemm& gemm, const Task& task, std::byte* scratch) const {
  const Gradient& gradient = gradient_of(task);
  const auto [expert, rows] = segment_of(task);
  const Index size = size_of(gradient.target.type);
  const Rows target = gradient.target.matrix(pass_.weights.place_of(expert)).from(task.rows.begin);
  const bool updates = gradient.update != nullptr;
  const Rows strip = updates ? Rows{scratch, target.type, strip_row_bytes(gradient.target) / size} : target;
  if (rows.size() > 0) {
    multiply(gemm, task, strip);
  } else {
    for (Index row = 0; row < task.rows.size(); ++row) std::memset(strip.from(row).data, 0, gradient.width * size);
  }
  if (!updates || rows.end < pass_.routing.rows_of_expert(expert).end) return;
  for (Index row = 0; row < task.rows.size(); ++row)
    gradient.update->run_row(target.from(row).data, strip.from(row).data);
}

void WeightGradients::multiply(Gemm& gemm, const Task& task, Rows strip) const {
  const Gradient& gradient = gradient_of(task);
  const Range rows = segment_of(task).rows;
  const Range all = pass_.routing.rows_of_expert(segment_of(task).expert);
  Term term = dyt_x(gradient.grad_out(rows.begin).from(0, task.rows.begin), input_of(task));
  if (gradient.projection == kDown) term.a_weights = pass_.routing.weight_of_row() + rows.begin;

  const auto write = [&](const Tile& tile) {
    if (rows.end < all.end) return;
    const Index column = tile.panel * kPanel;
    const Index width = lesser(kPanel, gradient.width - column);
    pass_.kernels.copy(tile.sums[0], strip.from(tile.rows.begin, column), tile.rows.size(), width, width, 1);
  };
  const Rows carry{gradient.carry.as<float>(), DType::kF32, round_up(gradient.width, kPanel)};
  gemm.run({.terms = {&term, 1},
            .rows = task.rows.size(),
            .width = gradient.width,
            .panels = task.panels,
            .c = rows.size() < all.size() ? carry.from(task.rows.begin) : Rows(),
            .accumulate = rows.begin > all.begin,
            .epilogue = std::cref(write)});
}

}  // namespace kt
