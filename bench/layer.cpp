// The whole layer on the active tier, with rank-16 adapters, and the packing of its weights.
#include "layer_step.h"

namespace kt::bench {
namespace {

void step(benchmark::State& state, const Model& model) {
  const LayerStep run(model, active_tier());
  run();
  for ([[maybe_unused]] auto iteration : state) run();
  state.counters["FLOP"] = rate(run.flops());
  state.counters["weight_bytes"] = rate(run.weight_bytes());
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
