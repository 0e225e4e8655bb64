// The whole layer on the active tier, with rank-16 adapters, and the packing of its weights.
#include "moe/layer.h"

#include "common.h"

namespace kt::bench {
namespace {

constexpr Index kRank = 16;
constexpr Index kTopK = 2;

void step(benchmark::State& state, const Model& model) {
  const Index experts = expert_count(model);
  const Index tokens = experts * model.rows / kTopK;
  Layer layer({.experts = experts, .hidden = model.hidden, .intermediate = model.intermediate});
  const ExpertShape& shape = layer.weights().shape();
  std::vector<Tensor> owned;
  const auto tensor = [&](DType type, std::initializer_list<Index> size) {
    return owned.emplace_back(type, size).view();
  };
  const auto rows = [&] { return tensor(DType::kBf16, {tokens, model.hidden}); };
  const auto factors = [&](Projection projection) {
    return Factors{tensor(DType::kBf16, {experts, kRank, shape.in(projection)}),
                   tensor(DType::kBf16, {experts, shape.out(projection), kRank})};
  };

  Inputs inputs{rows(), tensor(DType::kI64, {tokens, kTopK}), tensor(DType::kF32, {tokens, kTopK})};
  Gradients gradients{rows(), tensor(DType::kF32, {tokens, kTopK})};
  for (const Projection projection : kProjections) {
    fill(layer.weights(), projection, matrix_for(shape, projection));
    inputs.adapters[projection] = factors(projection);
    inputs.scales[projection] = 2;
    gradients.adapters[projection] = factors(projection);
  }
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  auto* ids = static_cast<std::int64_t*>(inputs.expert_ids.data);
  std::generate_n(ids, tokens * kTopK, [&] { return static_cast<Index>(random()) % experts; });
  const Saved saved{tensor(DType::kBf16, {tokens * kTopK, layer.preactivation_width()}),
                    tensor(DType::kF32, {tokens * kTopK, lora_product_width(inputs)})};
  const View output = rows();
  const View grad_output = rows();

  const auto run = [&] {
    layer.forward(inputs, output, saved);
    layer.backward(inputs, saved, grad_output, Rule::kExact, gradients);
  };
  run();
  for ([[maybe_unused]] auto iteration : state) run();
  const Index weights = 3 * model.hidden * model.intermediate;
  state.counters["FLOP"] = rate(tokens * kTopK * (4 * weights + 18 * kRank * (model.hidden + model.intermediate)));
  state.counters["weight_bytes"] = rate(2 * layer.weights().bytes());
}

// Into memory that is already resident, so that this is the packer's rate and not the page faults'.
void pack(benchmark::State& state, const Model& model) {
  const ExpertShape shape{expert_count(model), model.hidden, model.intermediate};
  ExpertWeights weights(shape, Runtime::get({}), active_tier());
  const Tensor stack(DType::kBf16, {shape.experts, shape.intermediate, shape.hidden});
  const auto run = [&] {
    for (Index expert = 0; expert < shape.experts; ++expert) {
      weights.store(expert, kUp,
                    View::dense(stack.view().matrix(expert).data, DType::kBf16, {shape.intermediate, shape.hidden}));
    }
  };
  run();
  for ([[maybe_unused]] auto iteration : state) run();
  state.counters["weight_bytes"] = rate(weights.bytes() / 3);
}

void register_all() {
  for (const Model& model : kModels) {
    add(concat(model.name, "/pack"), [=](benchmark::State& state) { pack(state, model); });
    add(concat(model.name, "/step"), [=](benchmark::State& state) { step(state, model); });
  }
}

}  // namespace
}  // namespace kt::bench

int main(int argc, char** argv) { return kt::bench::run(argc, argv, kt::bench::register_all); }
