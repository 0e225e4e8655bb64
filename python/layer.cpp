#include "moe/layer.h"

#include <memory>

#include "base/error.h"
#include "bindings.h"
#include "dlpack.h"
#include "names.h"
#include "optimizer.h"

namespace kt::python {
namespace {

namespace py = pybind11;
using py::arg;

using SixTensors = std::array<py::object, 6>;

std::array<Factors, 3> factors_of(const SixTensors& tensors) {
  std::array<Factors, 3> factors;
  for (std::size_t i = 0; i < factors.size(); ++i) factors[i] = {view_of(tensors[2 * i]), view_of(tensors[2 * i + 1])};
  return factors;
}

// Inputs, with the capsules that keep their tensors alive.
struct HeldInputs {
  Inputs inputs;
  py::tuple capsules;
};

HeldInputs hold_inputs(const py::object& x, const py::object& expert_ids, const py::object& routing_weights,
                       const SixTensors& adapters, const std::array<float, 3>& scales, float dropout,
                       std::uint64_t seed) {
  return {{view_of(x), view_of(expert_ids), view_of(routing_weights), factors_of(adapters), scales, dropout, seed},
          py::make_tuple(x, expert_ids, routing_weights, adapters)};
}

using ThreeTensors = std::array<py::object, 3>;

void set_trained(HeldInputs& held, const py::object& ids, const ThreeTensors& weights, const ThreeTensors& biases) {
  TrainedExperts trained{view_of(ids)};
  for (const Projection projection : kProjections)
    trained.stacks[projection] = {view_of(weights[projection]), view_of(biases[projection])};
  held.capsules = py::make_tuple(held.capsules, ids, weights, biases);
  held.inputs.trained = trained;
}

struct HeldStackGradients {
  std::array<StackGradients, 3> gradients{};
  py::tuple objects;
};

HeldStackGradients hold_stack_gradients(const ThreeTensors& weights, const ThreeTensors& biases,
                                        const std::array<py::object, 3>& updates) {
  HeldStackGradients held{.objects = py::make_tuple(weights, biases, updates)};
  for (const Projection projection : kProjections) {
    const auto* update = updates[projection].cast<const HeldAdamWStep*>();
    held.gradients[projection] = {view_of(weights[projection]), view_of(biases[projection]),
                                  update != nullptr ? &update->step : nullptr};
  }
  return held;
}

std::unique_ptr<Layer> make_layer(Index experts, Index hidden, Index intermediate, std::string_view activation,
                                  float limit, float up_limit, float alpha, bool has_bias, int threads, int pools,
                                  std::vector<int> numa_nodes, const std::array<Format, 3>& formats, bool plain,
                                  bool int8_products) {
  constexpr std::array kKinds{"silu", "gelu_tanh", "clamped_silu", "clamped_swish", "relu2", "softcapped"};
  const LayerConfig config{
      .experts = experts,
      .hidden = hidden,
      .intermediate = intermediate,
      .activation = {parse<Activation::Kind>("activation", activation, kKinds), limit, alpha, up_limit},
      .has_bias = has_bias,
      .placement = {threads, pools, std::move(numa_nodes)},
      .format = formats[kUp],
      .plain = plain,
      .gate_format = formats[kGate],
      .down_format = formats[kDown],
      .int8_products = int8_products};
  std::unique_ptr<Layer> layer;
  without_gil([&] { layer = std::make_unique<Layer>(config); });
  return layer;
}

void borrow(Layer& layer, std::string_view projection, const py::object& stack) {
  const View view = view_of(stack);
  without_gil([&] { layer.weights().borrow(parse<Projection>("projection", projection, kProjectionNames), view); });
}

void forward(const Layer& layer, const HeldInputs& held, const py::object& output, const py::object& preactivations,
             const py::object& lora_products) {
  const View output_view = view_of(output);
  const Saved saved{view_of(preactivations), view_of(lora_products)};
  without_gil([&] { layer.forward(held.inputs, output_view, saved); });
}

void backward(const Layer& layer, const HeldInputs& held, const py::object& preactivations,
              const py::object& lora_products, const py::object& grad_output, std::string_view rule_name,
              const py::object& grad_x, const py::object& grad_routing_weights, const SixTensors& adapter_grads,
              const HeldStackGradients* trained) {
  const auto rule = parse<Rule>("backward rule", rule_name, std::array{"exact", "skip", "contract"});
  const Saved saved{view_of(preactivations), view_of(lora_products)};
  const View grad_output_view = view_of(grad_output);
  Gradients gradients{view_of(grad_x), view_of(grad_routing_weights), factors_of(adapter_grads)};
  if (trained != nullptr) gradients.trained = trained->gradients;
  without_gil([&] { layer.backward(held.inputs, saved, grad_output_view, rule, gradients); });
}

}  // namespace

void bind_layer(py::module_& module) {
  module.attr("RANK_MULTIPLE") = kWidthMultiple;
  module.attr("MAX_RANK") = kMaxRank;
  module.attr("MAX_SLOTS") = kMaxSlots;
  module.def("empty", empty_tensor);
  bind_optimizer(module);
  py::class_<HeldInputs>(module, "Inputs").def(py::init(&hold_inputs)).def("set_trained", set_trained);
  py::class_<HeldStackGradients>(module, "StackGradients").def(py::init(&hold_stack_gradients));
  py::class_<Layer>(module, "Layer")
      .def(py::init(&make_layer), py::kw_only(), arg("experts"), arg("hidden"), arg("intermediate"), arg("activation"),
           arg("limit"), arg("up_limit"), arg("alpha"), arg("has_bias"), arg("threads"), arg("pools"),
           arg("numa_nodes"), arg("formats") = std::array<Format, 3>{}, arg("plain") = false,
           arg("int8_products") = false)
      .def_property_readonly("preactivation_width", &Layer::preactivation_width)
      .def_property_readonly("weights", [](Layer& layer) -> WeightStore& { return layer.weights(); })
      .def("borrow", borrow)
      .def("forward", forward)
      .def("backward", backward);
}

}  // namespace kt::python
