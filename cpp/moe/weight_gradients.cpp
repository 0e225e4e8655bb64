#include "moe/weight_gradients.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "gemm/shallow_product.h"

namespace kt {
namespace {

// For an expert with many rows, whose input is packed again for each strip.
constexpr Index kStripRows = 4 * ShallowProduct::kStripRows;

Index strip_row_bytes(const View& target) { return odd_lines(target.shape[2] * size_of(target.type)); }

}  // namespace

void WeightGradients::add(Projection projection, const StackGradients& targets, const RowSource& grad_out,
                          const RowSource& input) {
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

void WeightGradients::run(Gemm& gemm, const Task& task, std::byte* scratch) const {
  const Gradient& gradient = gradient_of(task);
  const auto [expert, rows] = segment_of(task);
  const Range all = pass_.routing.rows_of_expert(expert);
  Term term;
  std::optional<ShallowProduct> shallow;
  if (rows.size() > 0) {
    term = dyt_x(gradient.grad_out(rows.begin), Matrix::plain(gradient.input(rows.begin), rows.size(), gradient.width));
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
Blocks WeightGradients::soon_written(const Gradient& gradient, Rows target, Range outs) {
  if (target.stride != gradient.width) return {};
  const auto* first = static_cast<const std::byte*>(target.data);
  const Index bytes = outs.size() * gradient.width * size_of(target.type);
  if (gradient.update == nullptr) return {first + bytes, 0, bytes, 1};
  return {first, gradient.update->codes_of(first) - first, bytes, 2};
}

void WeightGradients::multiply(Gemm& gemm, const Task& task, Term term, Range outs, Rows strip) const {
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

}  // namespace kt
