#include "support/problem.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace kt::test {
namespace {

double unit_gain(Index depth) { return 1 / std::sqrt(static_cast<double>(depth)); }

bool is_fully_written(const Tensor& tensor) {
  const auto* bytes = tensor.as<std::uint8_t>();
  const View view = tensor.view();
  const Index size = size_of(view.type);
  for (Index i = 0; i < view.shape[0] * view.shape[1]; ++i) {
    if (std::count(bytes + i * size, bytes + (i + 1) * size, 0xff) == size) return false;
  }
  return tensor.surroundings_are_intact();
}

}  // namespace

// An adapter's term is about half as large as the base weights', so a lost one is far outside the contract.
Problem::Problem(const Spec& spec) : spec(spec) {
  Random random(spec.seed);
  for (const Projection projection : shape().projections()) {
    const Index in = shape().in(projection);
    const Index outputs = spec.experts * shape().out(projection);
    weights[projection] = random.bf16(outputs * in, unit_gain(in));
    if (spec.has_bias) biases[projection] = random.bf16(outputs, 0.5);
    const Index rank = spec.ranks[projection];
    if (rank == 0) continue;
    const bool shared = projection == kUp && spec.shared_a;
    if (!shared) a[projection] = random.bf16(spec.experts * rank * in, unit_gain(in));
    b[projection] = random.bf16(outputs * rank, 0.25 * unit_gain(rank));
    scales[projection] = shared ? scales[kGate] : 1.7F + 0.3F * static_cast<float>(projection);
  }
  x = random.bf16(spec.tokens * spec.hidden);
  grad_output = random.bf16(spec.tokens * spec.hidden);
  for (Index slot = 0; slot < spec.tokens * spec.top_k; ++slot) {
    expert_ids.push_back(random.below(spec.experts));
    routing_weights.push_back(static_cast<float>((0.3 + random.uniform()) * (random.below(4) == 0 ? -1 : 1)));
  }
}

std::string gradient_name(Projection projection, char factor) {
  return concat("grad_", kProjectionNames[projection], "_") + factor;
}

LayerConfig layer_config(const Problem& problem, const Call& call) {
  return {.experts = problem.spec.experts,
          .hidden = problem.spec.hidden,
          .intermediate = problem.spec.intermediate,
          .activation = problem.spec.activation,
          .has_bias = problem.spec.has_bias,
          .placement = call.placement,
          .scratch_budget = call.scratch_budget};
}

void store_weights(Layer& layer, const Problem& problem) {
  const ExpertShape shape = problem.shape();
  for (const Projection projection : shape.projections()) {
    const Index in = shape.in(projection);
    const Index out = shape.out(projection);
    const Tensor weights(DType::kBf16, {shape.experts, out, in}, problem.weights[projection]);
    for (Index expert = 0; expert < shape.experts; ++expert) {
      layer.weights().store(expert, projection,
                            View::dense(weights.as<Bf16>() + expert * out * in, DType::kBf16, {out, in}));
      if (!shape.has_bias) continue;
      const auto bias = problem.biases[projection].begin() + expert * out;
      layer.weights().store_bias(expert, projection, Tensor(DType::kF32, {out}, Values(bias, bias + out)).view());
    }
  }
}

Results run_layer(const Layer& layer, const Problem& problem, const Call& call) {
  const Spec& spec = problem.spec;
  const Tensor x(DType::kBf16, {spec.tokens, spec.hidden}, problem.x);
  const Tensor routing_weights(DType::kF32, {spec.tokens, spec.top_k}, problem.routing_weights);
  std::vector<Index> ids = problem.expert_ids;
  Inputs inputs{.x = x.view(),
                .expert_ids = View::dense(ids.data(), DType::kI64, {spec.tokens, spec.top_k}),
                .routing_weights = routing_weights.view(),
                .scales = problem.scales,
                .dropout = spec.dropout,
                .seed = spec.seed};

  std::map<std::string, Tensor> written;
  const auto result = [&](const std::string& name, DType type, const std::vector<Index>& shape, Layout layout) {
    return call.forward_only && name != "output" ? View() : (written[name] = Tensor(type, shape, layout)).view();
  };
  const View output = result("output", call.result_type, {spec.tokens, spec.hidden}, Layout::kDense);
  Gradients gradients{result("grad_x", call.result_type, {spec.tokens, spec.hidden}, Layout::kDense),
                      result("grad_routing_weights", DType::kF32, {spec.tokens, spec.top_k}, Layout::kDense)};
  std::map<std::string, Tensor> factors;
  for (const Projection projection : kProjections) {
    const auto add = [&](char letter, const Values& values, const std::vector<Index>& shape, View Factors::* factor) {
      if (values.empty()) return;
      const std::string name = gradient_name(projection, letter);
      factors[name] = Tensor(call.adapter_type, shape, values, call.adapter_layout);
      inputs.adapters[projection].*factor = factors[name].view();
      gradients.adapters[projection].*factor = result(name, call.adapter_type, shape, call.adapter_layout);
    };
    const Index rank = spec.ranks[projection];
    add('a', problem.a[projection], {spec.experts, rank, problem.shape().in(projection)}, &Factors::a);
    add('b', problem.b[projection], {spec.experts, problem.shape().out(projection), rank}, &Factors::b);
  }

  if (call.forward_only) {
    layer.forward(inputs, output);
  } else {
    const Tensor preactivations(DType::kBf16, {std::ssize(ids), layer.preactivation_width()});
    const Tensor products(DType::kF32, {std::ssize(ids), lora_product_width(inputs)});
    const Saved saved{preactivations.view(), products.view()};
    layer.forward(inputs, output, saved);
    require(is_fully_written(preactivations) && is_fully_written(products), "the saved state is not exactly filled");
    layer.backward(inputs, saved, Tensor(DType::kBf16, {spec.tokens, spec.hidden}, problem.grad_output).view(),
                   spec.rule, gradients);
  }
  Results results;
  for (const auto& [name, tensor] : written) {
    require(tensor.surroundings_are_intact(), "the core wrote outside ", name);
    results[name] = tensor.values();
  }
  return results;
}

Results run_layer(const Kernels& kernels, const Problem& problem, const Call& call) {
  Layer layer(layer_config(problem, call), &kernels);
  store_weights(layer, problem);
  return run_layer(layer, problem, call);
}

std::string mismatches(const Results& got, const Results& wanted, double tolerance) {
  std::string report;
  for (const auto& [name, values] : wanted) {
    const double error = got.contains(name) ? relative_error(got.at(name), values) : INFINITY;
    if (error > tolerance) report += concat(name, " is off by ", 100 * error, "%; ");
  }
  return report;
}

}  // namespace kt::test
