#pragma once

#include <algorithm>

#include "common.h"
#include "moe/layer.h"

namespace kt::bench {

// The forward and backward pass of a whole layer, with adapters of rank 16.
class LayerStep {
 public:
  LayerStep(const Model& model, const Kernels& kernels)
      : model_(model),
        layer_({.experts = expert_count(model), .hidden = model.hidden, .intermediate = model.intermediate}, &kernels) {
    const ExpertShape& shape = layer_.weights().shape();
    const Index tokens = shape.experts * model.rows / kTopK;
    const auto rows = [&] { return tensor(DType::kBf16, {tokens, model.hidden}); };
    const auto factors = [&](Projection projection) {
      return Factors{tensor(DType::kBf16, {shape.experts, kRank, shape.in(projection)}),
                     tensor(DType::kBf16, {shape.experts, shape.out(projection), kRank})};
    };
    inputs_ = {rows(), tensor(DType::kI64, {tokens, kTopK}), tensor(DType::kF32, {tokens, kTopK})};
    gradients_ = {rows(), tensor(DType::kF32, {tokens, kTopK})};
    for (const Projection projection : kProjections) {
      fill(layer_.weights(), projection, matrix_for(shape, projection));
      inputs_.adapters[projection] = factors(projection);
      inputs_.scales[projection] = 2;
      gradients_.adapters[projection] = factors(projection);
    }
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
    auto* ids = static_cast<std::int64_t*>(inputs_.expert_ids.data);
    std::generate_n(ids, tokens * kTopK, [&] { return static_cast<Index>(random()) % shape.experts; });
    saved_ = {tensor(DType::kBf16, {tokens * kTopK, layer_.preactivation_width()}),
              tensor(DType::kF32, {tokens * kTopK, lora_product_width(inputs_)})};
    output_ = rows();
    grad_output_ = rows();
  }

  void operator()() const {
    layer_.forward(inputs_, output_, saved_);
    layer_.backward(inputs_, saved_, grad_output_, Rule::kExact, gradients_);
  }

  Index flops() const {
    const Index weights = 3 * model_.hidden * model_.intermediate;
    return output_.shape[0] * kTopK * (4 * weights + 18 * kRank * (model_.hidden + model_.intermediate));
  }
  Index weight_bytes() const { return 2 * layer_.weights().bytes(); }

 private:
  static constexpr Index kRank = 16;
  static constexpr Index kTopK = 2;

  View tensor(DType type, std::initializer_list<Index> shape) { return owned_.emplace_back(type, shape).view(); }

  Model model_;
  Layer layer_;
  std::vector<Tensor> owned_;
  Inputs inputs_;
  Gradients gradients_;
  Saved saved_;
  View output_;
  View grad_output_;
};

}  // namespace kt::bench
