// The adapters of a single token, as in generation. They are read where they lie, with any strides: gathering and
// packing them would take several times as long as their products.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/dense.h"
#include "moe/pass.h"

namespace kt {

class TokenAdapters {
 public:
  // Its rows must fit in one wave.
  static bool suits(const Inputs& inputs, const Saved& saved) {
    return inputs.x.shape[0] == 1 && inputs.expert_ids.shape[1] <= kRowBlock && inputs.dropout == 0 &&
           !saved.lora_products && lora_product_width(inputs) > 0;
  }

  // `inputs` has the adapters, and the inputs of `pass` have none.
  TokenAdapters(Pass& pass, const Inputs& inputs) : pass_(pass), inputs_(inputs) {
    for (Index expert = 0; expert < pass.shape.experts; ++expert)
      experts_.resize(pass.routing.rows_of_expert(expert).end, expert);
  }

  // Computes what the adapters of these projections add. They all read `input`, which has a row for each of the pass.
  void compute(std::span<const Projection> projections, Rows input) {
    constexpr Index kOutputsPerTask = 128;
    Queues by_a(1);
    Queues by_b(1);
    for (const Projection projection : projections) {
      const auto& [a, b] = inputs_.adapters[projection];
      if (!b) continue;
      products_[projection].resize(experts_.size() * b.shape[2]);
      terms_[projection].resize(experts_.size() * b.shape[1]);
      for (Index row = 0; a && row < std::ssize(experts_); ++row) by_a[0].push_back({0, projection, {row, row + 1}});
      for (Index first = 0; first < b.shape[1]; first += kOutputsPerTask)
        by_b[0].push_back({0, projection, {first, lesser(first + kOutputsPerTask, b.shape[1])}});
    }
    pass_.lease.run("forward.project", by_a, [&](Worker& worker) {
      while (const Task* task = worker.tasks.take())
        multiply_by_a(task->item, task->rows.begin, input, reinterpret_cast<float*>(worker.scratch));
    });
    pass_.lease.for_each("forward.project", by_b, [this](const Task& task) { multiply_by_b(task.item, task.rows); });
  }

  // Adds some columns of what was computed for `rows` to FP32 `sums`, which begin at that row and column.
  void add(Projection projection, Range rows, Range columns, Rows sums) const {
    if (terms_[projection].empty()) return;
    const Index width = inputs_.adapters[projection].b.shape[1];
    for (Index i = 0; i < rows.size(); ++i) {
      pass_.kernels.add_rows(sums.row<float>(i), &terms_[projection][(rows.begin + i) * width + columns.begin],
                             lesser(columns.end, width) - columns.begin, sums.from(i));
    }
  }

 private:
  // Calls `use` with the stack's values in their own type, and a function that makes a float of one.
  static void with_values(const View& stack, const auto& use) {
    const Rows first = stack.matrix(0);
    if (stack.type == DType::kBf16) return use(first.row<Bf16>(0), [](Bf16 value) { return to_float(value); });
    use(first.row<float>(0), [](float value) { return value; });
  }

  // Adds one expert's matrix times `x` to `y`.
  static void add_strided(const View& a, Index expert, const float* x, float* y) {
    with_values(a, [&](const auto* stack, const auto& widen) {
      for (Index j = 0; j < a.shape[2]; ++j) {
        const auto* column = stack + expert * a.stride[0] + j * a.stride[2];
        for (Index i = 0; i < a.shape[1]; ++i) y[i] += widen(column[i * a.stride[1]]) * x[j];
      }
    });
  }

  void multiply_by_a(Index projection, Index row, Rows input, float* scratch) {
    const View& a = inputs_.adapters[projection].a;
    const auto [experts, rank, in] = a.shape;
    const Rows x{scratch, DType::kF32, 0};
    float* const product = &products_[projection][row * rank];
    pass_.kernels.copy(input.from(row), x, 1, in, in, inputs_.scales[projection]);
    if (!a.has_unit_stride(2)) return add_strided(a, experts_[row], scratch, product);
    pass_.kernels.dense->multiply_thin({{{x, a.matrix(experts_[row]), in}, {}}, 1, rank, {product, DType::kF32, 0}});
  }

  // PEFT's B has the expert as its fastest index. With the outputs as the outer loop, it is read in its own order.
  void multiply_by_b(Index projection, Range outputs) {
    const View& b = inputs_.adapters[projection].b;
    const float* products = products_[inputs_.adapters[projection].a ? projection : Index{kGate}].data();
    float* const terms = terms_[projection].data();
    const Index rank = b.shape[2];
    with_values(b, [&](const auto* stack, const auto& widen) {
      for (Index i = outputs.begin; i < outputs.end; ++i) {
        for (Index row = 0; row < std::ssize(experts_); ++row) {
          const auto* weights = stack + experts_[row] * b.stride[0] + i * b.stride[1];
          float sum = 0;
          for (Index j = 0; j < rank; ++j) sum += widen(weights[j * b.stride[2]]) * products[row * rank + j];
          terms[row * b.shape[1] + i] = sum;
        }
      }
    });
  }

  Pass& pass_;
  const Inputs& inputs_;
  std::vector<Index> experts_;                  // of each row
  std::array<std::vector<float>, 3> products_;  // [row][rank]: scale A v
  std::array<std::vector<float>, 3> terms_;     // [row][out]: B times those
};

}  // namespace kt
