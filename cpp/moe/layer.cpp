// The boundary: every argument is checked here, and nowhere further in.
#include "moe/layer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/process.h"
#include "kernels/int8.h"
#include "kernels/tiers.h"
#include "moe/pass.h"

namespace kt {
namespace {

Activation checked(const Activation& activation) {
  require(activation.limit > 0 && activation.up_limit > 0, "the activation's limits must be positive");
  require(activation.kind != Activation::Kind::kSoftcapped || std::isfinite(activation.limit + activation.up_limit),
          "a soft-capped activation's limits must be finite");
  require(std::isfinite(activation.alpha), "the activation's alpha must be finite");
  return activation;
}

std::string factor_name(Projection projection, const char* factor) {
  return concat(kProjectionNames[projection], "_lora_", factor);
}

void check_adapter(const ExpertShape& shape, const Inputs& inputs, Projection projection) {
  const auto& [own_a, b] = inputs.adapters[projection];
  if (!own_a && !b) return;
  const bool shared = projection == kUp && !own_a;
  const View& a = shared ? inputs.adapters[kGate].a : own_a;
  const std::string a_name = factor_name(projection, "a");
  const std::string b_name = factor_name(projection, "b");
  require(projection != kGate || shape.has_gate, "this layer's activation has no gate, so it takes no gate adapter");
  require(a && b, a_name, " and ", b_name, " must be given together");
  if (a.dims != 3) refuse(a_name, " must be [experts, rank, in], not ", describe_shape(a));
  const Index rank = a.shape[1];
  require(rank >= 1 && rank <= kMaxRank, "the rank of ", a_name, " must be from 1 to ", kMaxRank, ", not ", rank);
  require_shape(a_name, a, {shape.experts, rank, shape.in(projection)});
  require_shape(b_name, b, {shape.experts, shape.out(projection), rank});
  require_float(a_name, a);
  require_float(b_name, b);
  require(std::isfinite(inputs.scales[projection]), "the scale of the ", kProjectionNames[projection],
          " adapter must be finite");
  require(!shared || inputs.scales[kUp] == inputs.scales[kGate], "adapters that share an A must share their scale");
}

void check_trained(const ExpertShape& shape, const TrainedExperts& trained) {
  if (!trained.ids) return;
  require_dense("the trained experts' ids", trained.ids, DType::kI64, {trained.count()});
  for (Index place = 0; place < trained.count(); ++place) {
    require(trained.id(place) > (place > 0 ? trained.id(place - 1) : -1) && trained.id(place) < shape.experts,
            "the trained experts' ids must ascend from 0 to below ", shape.experts);
  }
  for (const Projection projection : shape.projections()) {
    const Stack& stack = trained.stacks[projection];
    const std::string name = concat("the trained ", kProjectionNames[projection]);
    require(stack.weights && (stack.bias || !shape.has_bias), name, " weights or biases are missing");
    check_stack(name, shape, trained.count(), projection, stack);
  }
}

void check_stack_gradients(const ExpertShape& shape, const TrainedExperts& trained, Projection projection,
                           const StackGradients& gradients) {
  if (!gradients.weights && !gradients.bias && gradients.update == nullptr) return;
  const std::string name = concat("the gradient of the ", kProjectionNames[projection]);
  require(trained.ids && (projection != kGate || shape.has_gate), name, " weights is asked for without those weights");
  check_stack(name, shape, trained.count(), projection, {gradients.weights, gradients.bias});
  if (gradients.update == nullptr || trained.count() == 0) return;
  require(!gradients.weights, name, " weights goes into a tensor or into an update, and not into both");
  require(gradients.update->covers(trained.stacks[projection].weights), name,
          " weights has an update of other weights");
}

// A call that brings every expert's weights reads none of the layer's own.
std::shared_lock<std::shared_mutex> lock_weights(const ExpertWeights& weights, const Inputs& inputs) {
  if (inputs.trained.count() == weights.shape().experts) return {};
  const View& ids = inputs.expert_ids;
  auto lock = weights.lock_experts(
      {static_cast<const std::int64_t*>(ids.data), static_cast<std::size_t>(ids.shape[0] * ids.shape[1])});
  for (const Projection projection : weights.shape().projections()) {
    if (weights.shape().plain && !weights.borrowed(projection))
      throw std::runtime_error(concat("the ", kProjectionNames[projection], " weights were never borrowed"));
  }
  return lock;
}

void check_inputs(const ExpertShape& shape, const Inputs& inputs) {
  if (inputs.expert_ids.dims != 2)
    refuse("expert_ids must be [tokens, top_k], not ", describe_shape(inputs.expert_ids));
  const Index tokens = inputs.expert_ids.shape[0];
  const Index top_k = inputs.expert_ids.shape[1];
  require(top_k >= 1, "expert_ids must have at least one slot for each token");
  require(tokens <= kMaxSlots / top_k, "one call takes at most ", kMaxSlots, " tokens x top_k, not ", tokens, " x ",
          top_k);
  require_dense("x", inputs.x, DType::kBf16, {tokens, shape.hidden});
  require_dense("expert_ids", inputs.expert_ids, DType::kI64, {tokens, top_k});
  require_dense("routing_weights", inputs.routing_weights, DType::kF32, {tokens, top_k});
  require(inputs.dropout >= 0 && inputs.dropout < 1, "dropout must be at least 0 and below 1, not ", inputs.dropout);
  for (const Projection projection : kProjections) check_adapter(shape, inputs, projection);
  check_trained(shape, inputs.trained);
}

void check_result(const char* name, const View& result, const Inputs& inputs) {
  require_float(name, result);
  require_dense(name, result, result.type, {inputs.x.shape[0], inputs.x.shape[1]});
}

void check_saved(const Layer& layer, const Inputs& inputs, const Saved& saved) {
  const Index slots = inputs.expert_ids.shape[0] * inputs.expert_ids.shape[1];
  require_dense("the saved pre-activations", saved.preactivations, DType::kBf16, {slots, layer.preactivation_width()});
  require_dense("the saved LoRA products", saved.lora_products, DType::kF32, {slots, lora_product_width(inputs)});
}

void check_gradient(const std::string& factor_name, const View& gradient, const View& factor) {
  if (!gradient) return;
  const std::string name = "grad_" + factor_name;
  require(static_cast<bool>(factor), name, " is given without ", factor_name);
  require_shape(name, gradient, {factor.shape[0], factor.shape[1], factor.shape[2]});
  require_float(name, gradient);
  for (int dim = 0; dim < gradient.dims; ++dim) {
    require(gradient.stride[dim] != 0 || gradient.shape[dim] == 1, name, " must not be an expanded tensor");
  }
}

}  // namespace

Index lora_product_width(const Inputs& inputs) {
  Index width = 0;
  for (const Factors& factors : inputs.adapters) width += round_up(factors.a.shape[1], kWidthMultiple);
  return width;
}

Layer::Layer(const LayerConfig& config, const Kernels* kernels, std::shared_ptr<Runtime> runtime)
    : activation_(checked(config.activation)),
      scratch_budget_(config.scratch_budget),
      weights_({config.experts, config.hidden, config.intermediate, activation_.has_gate(), config.has_bias,
                config.format, config.plain, config.gate_format, config.down_format},
               runtime ? std::move(runtime) : Runtime::get(config.placement),
               kernels != nullptr ? *kernels : active_tier(config.int8_products)) {
  const auto lacks_integers = [this](Projection projection) {
    return !feeds_int8(weights_.shape().format_of(projection));
  };
  if (weights_.kernels().int8 != nullptr && !config.plain &&
      std::ranges::any_of(weights_.shape().projections(), lacks_integers)) {
    warn_once("int8 weights", "8-bit products do not take BF16, FP8 or act-order weights; such experts do without");
  }
}

void Layer::forward(const Inputs& inputs, const View& output, const Saved& saved) const {
  check_inputs(weights_.shape(), inputs);
  const bool saves = saved.preactivations || saved.lora_products;
  if (output || !saves) check_result("the output", output, inputs);
  if (saves) check_saved(*this, inputs, saved);
  const auto lock = lock_weights(weights_, inputs);
  run_forward(*this, inputs, output, saved);
}

void Layer::backward(const Inputs& inputs, const Saved& saved, const View& grad_output, Rule rule,
                     const Gradients& gradients) const {
  check_inputs(weights_.shape(), inputs);
  check_saved(*this, inputs, saved);
  require_dense("grad_output", grad_output, DType::kBf16, {inputs.x.shape[0], inputs.x.shape[1]});
  check_result("the gradient of x", gradients.x, inputs);
  require_dense("the gradient of routing_weights", gradients.routing_weights, DType::kF32,
                {inputs.expert_ids.shape[0], inputs.expert_ids.shape[1]});
  for (const Projection projection : kProjections) {
    check_gradient(factor_name(projection, "a"), gradients.adapters[projection].a, inputs.adapters[projection].a);
    check_gradient(factor_name(projection, "b"), gradients.adapters[projection].b, inputs.adapters[projection].b);
    check_stack_gradients(weights_.shape(), inputs.trained, projection, gradients.trained[projection]);
  }
  const auto lock = lock_weights(weights_, inputs);
  run_backward(*this, inputs, saved, grad_output, rule, gradients);
}

}  // namespace kt
