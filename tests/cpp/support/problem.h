// A whole layer's inputs, drawn from a seed, and the ways to get its results.
#pragma once

#include <map>
#include <string>

#include "moe/layer.h"
#include "support/tensor.h"

namespace kt::test {

// The relative L2 error that the output and every gradient must stay within.
inline constexpr double kContract = 0.006;

struct Spec {
  Index experts = 3;
  Index top_k = 2;
  Index hidden = 72;
  Index intermediate = 88;
  Index tokens = 30;
  std::array<Index, 3> ranks{8, 8, 8};  // zero: no adapter
  bool shared_a = false;
  Activation activation{};
  bool has_bias = false;
  float dropout = 0;
  Rule rule = Rule::kExact;
  std::uint64_t seed = 1;
};

struct Problem {
  explicit Problem(const Spec& spec);

  ExpertShape shape() const {
    return {spec.experts, spec.hidden, spec.intermediate, spec.activation.has_gate(), spec.has_bias};
  }

  Spec spec;
  // For each projection, with the expert first. What the layer lacks is empty.
  std::array<Values, 3> weights;
  std::array<Values, 3> biases;
  std::array<Values, 3> a;
  std::array<Values, 3> b;
  std::array<float, 3> scales{};
  Values x;
  Values grad_output;
  Values routing_weights;
  std::vector<Index> expert_ids;  // drawn independently, so a token may have an expert twice
};

// "output", "grad_x", "grad_routing_weights", and "grad_gate_a" and so on for the factors that the problem has.
using Results = std::map<std::string, Values>;

std::string gradient_name(Projection projection, char factor);

// How the core is called. The layouts and the scratch budget never change a result's bits.
struct Call {
  Placement placement{.threads = 1, .pools = 1, .numa_nodes = {}};
  DType result_type = DType::kBf16;
  DType adapter_type = DType::kBf16;
  Layout adapter_layout = Layout::kDense;
  Index scratch_budget = LayerConfig().scratch_budget;
  bool forward_only = false;
};

LayerConfig layer_config(const Problem& problem, const Call& call = {});
void store_weights(Layer& layer, const Problem& problem);

// Forward, then backward. Throws if the core writes outside a tensor or leaves part of the saved state unwritten.
Results run_layer(const Layer& layer, const Problem& problem, const Call& call = {});
// The same on a new layer.
Results run_layer(const Kernels& kernels, const Problem& problem, const Call& call = {});

// Names each result that is missing or further than `tolerance` from the wanted one. Empty if there is none.
std::string mismatches(const Results& got, const Results& wanted, double tolerance = kContract);

}  // namespace kt::test
