#include "support/step.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "dense/attention.h"
#include "dense/linear.h"
#include "dense/scan.h"
#include "dense/tokens.h"
#include "kernels/portable/tier.h"
#include "moe/layer.h"

namespace kt::test {
namespace {

constexpr Index kSimulatedRank = 16;

// No task runs, so only the first few values of a tensor are ever read, and none is written.
View unread(DType type, std::initializer_list<Index> shape) {
  static const Pages zeros(Index{1} << 20);
  return View::dense(zeros.data(), type, shape);
}

View unread_bf16(std::initializer_list<Index> shape) { return unread(DType::kBf16, shape); }
View unread_f32(std::initializer_list<Index> shape) { return unread(DType::kF32, shape); }

// Each expert takes a run of the slots, which goes round the tokens.
std::vector<Index> skewed_routing(const ExpertSizes& sizes, Index tokens, double skew) {
  std::vector<Index> ids(tokens * sizes.top_k);
  Index slot = 0;
  for (Index expert = 0; expert < sizes.count; ++expert) {
    double shares_left = 0;
    for (Index later = expert; later < sizes.count; ++later)
      shares_left += std::pow(static_cast<double>(later + 1) / static_cast<double>(expert + 1), -std::abs(skew));
    const Index rows = lesser(tokens, std::lround(static_cast<double>(std::ssize(ids) - slot) / shares_left));
    for (const Index end = slot + rows; slot < end; ++slot)
      ids[slot % tokens * sizes.top_k + slot / tokens] = skew < 0 ? sizes.count - 1 - expert : expert;
  }
  return ids;
}

// Each of its ops runs forward and backward.
class SimulatedStep {
 public:
  SimulatedStep(Simulation& simulation, const ModelSizes& model, Index tokens)
      : simulation_(simulation), model_(model), tokens_(tokens) {}

  void run(double skew) {
    simulation_.repeat(2 * model_.layers + 1, [&] { norm(1, hidden_); });
    simulation_.repeat(model_.layers - model_.delta.layers, [&] { attention_layer(); });
    simulation_.repeat(model_.delta.layers, [&] { delta_layer(); });
    simulation_.repeat(model_.dense_layers, [&] { feed_forward(model_.dense_intermediate); });
    simulation_.repeat(model_.layers - model_.dense_layers, [&] {
      frozen_linear(tokens_, hidden_, model_.experts.count);
      simulate_experts(simulation_, hidden_, model_.experts, tokens_, skew);
      if (model_.experts.shared > 0) feed_forward(model_.experts.shared);
    });
    head();
  }

 private:
  void frozen_linear(Index rows, Index in, Index out, DType grad_type = DType::kBf16) {
    const kt::Linear layer{.weights = plain_weights(unread_bf16({out, in}))};
    linear_forward(runtime_, tier_, layer, unread_bf16({rows, in}), {}, unread_bf16({rows, out}));
    linear_backward(runtime_, tier_, layer, {}, {}, unread_bf16({rows, out}), {.x = unread(grad_type, {rows, in})});
  }

  void linear(Index in, Index out) {
    const kt::Linear layer{.weights = plain_weights(unread_bf16({out, in})),
                           .a = unread_f32({kSimulatedRank, in}),
                           .b = unread_f32({out, kSimulatedRank})};
    const View x = unread_bf16({tokens_, in});
    const View y = unread_bf16({tokens_, out});
    const View projected = unread_f32({tokens_, kSimulatedRank});
    linear_forward(runtime_, tier_, layer, x, projected, y);
    linear_backward(runtime_, tier_, layer, x, projected, y, {x, layer.a, layer.b});
  }

  void norm(Index heads, Index width) {
    const View x = unread_bf16({tokens_, heads, width});
    for (const View& grad : {View(), x}) rms_norm(runtime_, tier_, {unread_bf16({width}), 0, 1e-6F}, x, grad, x);
  }

  void rotary(Index heads, Index width) {
    const View x = unread_bf16({tokens_, heads, width});
    const View angles = unread_bf16({tokens_, width / 2});
    for (const bool inverse : {false, true}) rotate(runtime_, tier_, {angles, angles, false, inverse}, x, x);
  }

  void feed_forward(Index intermediate) {
    simulation_.repeat(2, [&] { linear(hidden_, intermediate); });
    linear(intermediate, hidden_);
  }

  void attention_layer() {
    const auto& [heads, key_heads, key_width, value_width, has_gate, query_rank, key_rank, rotated] = model_.attention;
    if (query_rank > 0) {
      linear(hidden_, query_rank);
      norm(1, query_rank);
      linear(query_rank, heads * key_width);
      linear(hidden_, key_rank + rotated);
      norm(1, key_rank);
      linear(key_rank, heads * (key_width - rotated + value_width));
    } else {
      linear(hidden_, heads * key_width * (has_gate ? 2 : 1));
      linear(hidden_, key_heads * key_width);
      linear(hidden_, key_heads * value_width);
      norm(heads, key_width);
      norm(key_heads, key_width);
    }
    rotary(heads, rotated);
    rotary(query_rank > 0 ? 1 : key_heads, rotated);
    causal_attention();
    linear(heads * value_width, hidden_);
  }

  void causal_attention() {
    const AttentionSizes& sizes = model_.attention;
    std::vector<Index> spans(2 * tokens_);
    for (Index token = 0; token < tokens_; ++token) spans[2 * token + 1] = token + 1;
    const Attention call{unread_bf16({tokens_, sizes.heads, sizes.key_width}),
                         unread_bf16({tokens_, sizes.key_heads, sizes.key_width}),
                         unread_bf16({tokens_, sizes.key_heads, sizes.value_width}),
                         View::dense(spans.data(), DType::kI64, {1, tokens_, 2})};
    const View output = unread_bf16({tokens_, sizes.heads, sizes.value_width});
    const View sums = unread_f32({1, sizes.heads, tokens_});
    attention_forward(runtime_, tier_, call, output, sums);
    attention_backward(runtime_, tier_, call, output, sums, output, {call.queries, call.keys, call.values, sums});
  }

  void delta_layer() {
    const auto& [layers, key_heads, value_heads, width] = model_.delta;
    const Index channels = (2 * key_heads + value_heads) * width;
    for (const Index out : {channels, value_heads * width, value_heads, value_heads}) linear(hidden_, out);
    const View keys = unread_bf16({tokens_, key_heads, width});
    const View values = unread_bf16({tokens_, key_heads, value_heads / key_heads * width});
    scan::Call call;
    call.inputs.query = call.inputs.key = keys;
    call.inputs.value = call.inputs.gate = values;
    call.inputs.log_decay = call.inputs.beta = unread_f32({1, tokens_, value_heads});
    const scan::Tensors grads = call.inputs;
    call.inputs.taps = unread_f32({1, 4, channels});
    call.inputs.norm_weight = unread_f32({1, width});
    call.saved = unread_f32({(tokens_ - 1) / scan::kSavedEvery * value_heads, width, width});
    scan::forward(runtime_, tier_, call, values, {});
    scan::backward(runtime_, tier_, call, values, {}, grads);
    linear(value_heads * width, hidden_);
  }

  // In blocks of tokens, as kt_kernel/ops/dense/_head.py takes them.
  void head() {
    const Index most = lesser((Index{160} << 20) / (2 * model_.vocabulary), 1024);
    const Index rows = std::max<Index>(most / 256, 1) * 256;
    simulation_.repeat(ceil_div(tokens_, rows), [&] {
      const View floats = unread_f32({rows});
      const View labels = unread(DType::kI64, {rows});
      frozen_linear(rows, hidden_, model_.vocabulary, DType::kF32);
      score_tokens(runtime_, tier_, unread_bf16({rows, model_.vocabulary}), labels, 1, 0, floats,
                   {floats, floats, floats, labels});
    });
  }

  Simulation& simulation_;
  const ModelSizes& model_;
  Index tokens_;
  Index hidden_ = model_.hidden;
  Runtime& runtime_ = *simulation_.runtime();
  const Kernels& tier_ = kPortableKernels;  // its FP32 operands give the smallest waves
};

}  // namespace

// Plain weights are cut as packed ones are, and need no memory. The adapters are laid out as PEFT has them.
void simulate_experts(Simulation& simulation, Index hidden, const ExpertSizes& sizes, Index tokens, double skew) {
  Layer layer({.experts = sizes.count, .hidden = hidden, .intermediate = sizes.intermediate, .plain = true},
              &kPortableKernels, simulation.runtime());
  std::vector<Index> ids = skewed_routing(sizes, tokens, skew);
  Inputs inputs{unread_bf16({tokens, hidden}), View::dense(ids.data(), DType::kI64, {tokens, sizes.top_k}),
                unread_f32({tokens, sizes.top_k})};
  for (const Projection projection : kProjections) {
    const Index in = layer.weights().shape().in(projection);
    const Index out = layer.weights().shape().out(projection);
    layer.weights().borrow(projection, unread_bf16({sizes.count, out, in}));
    auto& [a, b] = inputs.adapters[projection];
    if (projection != kUp) a = unread_f32({sizes.count, kSimulatedRank, in});
    b = unread_f32({sizes.count, out, kSimulatedRank});
    b.stride = {1, kSimulatedRank * sizes.count, sizes.count};
  }
  const Saved saved{unread_bf16({std::ssize(ids), layer.preactivation_width()}),
                    unread_f32({std::ssize(ids), lora_product_width(inputs)})};
  layer.forward(inputs, inputs.x, saved);
  layer.backward(inputs, saved, inputs.x, Rule::kExact, {inputs.x, inputs.routing_weights, inputs.adapters});
}

void simulate_step(Simulation& simulation, const ModelSizes& model, Index tokens, double skew) {
  SimulatedStep(simulation, model, tokens).run(skew);
}

}  // namespace kt::test
