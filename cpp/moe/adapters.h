#pragma once

#include <algorithm>
#include <array>

#include "base/random.h"
#include "moe/layer.h"
#include "moe/restride.h"

namespace kt {

struct Adapter {
  View a_stack;
  View b_stack;
  Index rank = 0;   // zero if the projection has no adapter
  float scale = 0;  // includes dropout's 1 / (1 - p)
  bool owns_a = false;
  // Where its rank-wide values lie in a row of FP32 products, and in a row of scaled operands.
  Index product_column = 0;
  Index operand_column = 0;

  explicit operator bool() const { return rank > 0; }

  Matrix a(Index expert) const { return Matrix::plain(a_stack.matrix(expert), rank, a_stack.shape[2]); }
  Matrix b(Index expert) const { return Matrix::plain(b_stack.matrix(expert), b_stack.shape[1], rank); }
};

// One call's adapters, ready for the kernels.
class Adapters {
 public:
  // Without `needs_inward`, the gate and up adapters keep their columns but must not be read.
  Adapters(Runtime::Lease& lease, const Kernels& kernels, const Inputs& inputs, const Routing& routing,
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

  const Adapter& operator[](Projection projection) const { return adapters_[projection]; }
  Index product_width() const { return product_width_; }
  Index operand_width() const { return operand_width_; }

  // For rows from `first_row` on, of the input of the projection that owns an A. Without dropout it has no keys.
  DropMask mask(Projection projection, Index first_row) const {
    if (threshold_ == 0) return {};
    return {keys_.as<std::uint32_t>() + projection * rows_ + first_row, 0, threshold_};
  }

 private:
  void draw_keys(Runtime::Lease& lease, const Inputs& inputs, const Routing& routing) {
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

  std::array<Adapter, 3> adapters_;
  std::vector<Restrided> factors_;
  Index product_width_ = 0;
  Index operand_width_ = 0;
  Index rows_;
  Buffer keys_;  // [projection][row]
  std::uint32_t threshold_ = 0;
};

}  // namespace kt
