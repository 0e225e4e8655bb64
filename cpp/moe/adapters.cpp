#include "moe/adapters.h"

#include <algorithm>

#include "gemm/dropout.h"

namespace kt {

Adapters::Adapters(Runtime::Lease& lease, const Kernels& kernels, const Inputs& inputs, const Routing& routing,
                   bool needs_inward)
    : rows_(routing.rows()) {
  for (const Projection projection : kProjections) {
    const auto& [a, b] = inputs.adapters[projection];
    if (!b) continue;
    const auto prepare = [&](const View& factor) {
      if (projection != kDown && !needs_inward) return View();
      factors_.emplace_back(factor, DType::kBf16).gather(lease, kernels, routing);
      return factors_.back().view();
    };
    Adapter& adapter = adapters_[projection];
    if (a) {
      adapter = {.a_stack = prepare(a),
                 .b_stack = prepare(b),
                 .rank = a.shape[1],
                 .scale = inputs.scales[projection] / (1 - inputs.dropout),
                 .owns_a = true,
                 .product_column = product_width_,
                 .operand_column = operand_width_};
      product_width_ += round_up(adapter.rank, kWidthMultiple);
      operand_width_ += round_up(adapter.rank, std::max(kWidthMultiple, kernels.depth_multiple));
    } else {
      adapter = adapters_[kGate];
      adapter.b_stack = prepare(b);
      adapter.owns_a = false;
    }
  }
  if (inputs.dropout > 0 && product_width_ > 0) draw_keys(lease, inputs, routing);
}

void Adapters::draw_keys(Runtime::Lease& lease, const Inputs& inputs, const Routing& routing) {
  constexpr Index kRowsPerTask = 4096;
  threshold_ = dropout_threshold(inputs.dropout);
  keys_ = Buffer(std::ssize(kProjections) * rows_ * Index{sizeof(std::uint32_t)});
  lease.for_each("adapters.dropout", even_tasks(rows_, kRowsPerTask), [&](const Task& task) {
    for (const Projection projection : kProjections) {
      for (Index row = task.rows.begin; row < task.rows.end; ++row) {
        const std::uint64_t number = routing.slot_of_row()[row] * kProjections.size() + projection;
        keys_.as<std::uint32_t>()[projection * rows_ + row] = dropout_key(inputs.seed, number);
      }
    }
  });
}

DropMask Adapters::mask(Projection projection, Index first_row) const {
  if (threshold_ == 0) return {};
  return {keys_.as<std::uint32_t>() + projection * rows_ + first_row, 0, threshold_};
}

}  // namespace kt
