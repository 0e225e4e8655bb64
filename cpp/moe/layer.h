// A Mixture-of-Experts layer with LoRA adapters, whose experts are frozen unless a call brings their weights:
//
//   y[t] = sum over slots j of  w[t,j] * down_e(act(gate_e(x[t]), up_e(x[t]))),   e = ids[t,j]
//   proj_e(v) = W_e v + bias_e + scale * B_e (A_e dropout(v))
//
// Results have the same bits on every run and for every thread count, given the tier and the pool count.
#pragma once

#include <array>
#include <cstdint>

#include "moe/expert_weights.h"
#include "optim/adamw.h"

namespace kt {

inline constexpr Index kMaxRank = 512;
inline constexpr Index kMaxSlots = (Index{1} << 31) - 1;  // tokens x top-k in one call

struct LayerConfig {
  Index experts = 0;
  Index hidden = 0;
  Index intermediate = 0;
  Activation activation{};
  bool has_bias = false;
  Placement placement{};
  Format format{};
  // What one call may use of one pool's scratch. Only a shape whose kRowBlock rows alone need more gets more.
  Index scratch_budget = Index{96} << 20;
  // The weights stay in the caller's row-major BF16 tensors: see ExpertWeights::borrow.
  bool plain = false;
  // Where they differ from `format`.
  std::optional<Format> gate_format{};
  std::optional<Format> down_format{};
  // Weights whose codes allow it multiply rows rounded to 8 bits: see docs/int8.md.
  bool int8_products = false;
};

// A is [experts, rank, in] and B is [experts, out, rank]: BF16 or FP32, with any strides.
struct Factors {
  View a;
  View b;
};

// Read afresh at every call. Each adapter is optional; an up B without an A shares the gate's A, scale and dropout
// mask.
struct Inputs {
  View x;                // BF16 [tokens, hidden], dense
  View expert_ids;       // int64 [tokens, top_k], dense; -1 and `experts` mean "not here"
  View routing_weights;  // FP32 [tokens, top_k], dense
  std::array<Factors, 3> adapters{};
  std::array<float, 3> scales{};
  float dropout = 0;
  std::uint64_t seed = 0;
  TrainedExperts trained{};
};

// What forward leaves for backward, in a layout of its own. Both are dense and fully written.
struct Saved {
  View preactivations;  // BF16 [tokens x top_k, Layer::preactivation_width()]
  View lora_products;   // FP32 [tokens x top_k, lora_product_width(inputs)]
};

Index lora_product_width(const Inputs& inputs);

// The routing weights get their true gradient under every rule.
enum class Rule : std::uint8_t {
  kExact,
  kSkip,      // x's gradient passes through the base weights only, and the adapters' gradients are zero
  kContract,  // the down adapter is left out of the intermediate's gradient
};

// Each is optional, and laid out as in `Stack`.
struct StackGradients {
  View weights;
  View bias;
  // In place of `weights`: each expert takes this step as soon as its gradient is known, after its last use.
  const AdamWStep* update = nullptr;
};

// All are overwritten.
struct Gradients {
  View x;                             // BF16 or FP32, dense
  View routing_weights;               // FP32, dense
  std::array<Factors, 3> adapters{};  // each optional; BF16 or FP32, with any strides
  std::array<StackGradients, 3> trained{};
};

// Calls may come from any thread; those that share a runtime take turns. A call that throws has written nothing.
class Layer {
 public:
  // Without `kernels`, the active tier. Without `runtime`, that of the config's placement.
  explicit Layer(const LayerConfig& config, const Kernels* kernels = nullptr, std::shared_ptr<Runtime> runtime = {});

  ExpertWeights& weights() { return weights_; }
  const ExpertWeights& weights() const { return weights_; }
  const Activation& activation() const { return activation_; }
  Index scratch_budget() const { return scratch_budget_; }
  Index preactivation_width() const { return weights_.shape().intermediate_panels() * activation_.saved_width(); }

  // `output` is BF16 or FP32, dense, shaped like x. With an empty `saved`, nothing is kept. With an empty
  // `output`, only `saved` is filled, which needs no product with the down projection's weights.
  void forward(const Inputs& inputs, const View& output, const Saved& saved = {}) const;

  // `inputs` and `saved` are those of a forward. `grad_output` is BF16, dense.
  void backward(const Inputs& inputs, const Saved& saved, const View& grad_output, Rule rule,
                const Gradients& gradients) const;

 private:
  Activation activation_;
  Index scratch_budget_;
  ExpertWeights weights_;
};

}  // namespace kt
