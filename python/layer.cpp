// The experts' layer, and the optimizer that it can run during backward.
#include "moe/layer.h"

#include "bindings.h"
#include "kernels/tiers.h"

KT_FROM_FIELDS(kt::Factors, 2);
KT_FROM_FIELDS(kt::Stack, 2);
KT_FROM_FIELDS(kt::TrainedExperts, 2);
KT_FROM_FIELDS(kt::Inputs, 8);
KT_FROM_FIELDS(kt::Saved, 2);
KT_FROM_FIELDS(kt::StackGradients, 3);
KT_FROM_FIELDS(kt::Gradients, 4);
KT_FROM_FIELDS(kt::AdamWSettings, 7);

namespace kt::python {
namespace {

using py::arg;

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
  return without_gil([&] { return std::make_unique<Layer>(config); });
}

void borrow(Layer& layer, std::string_view projection, const View& stack) {
  layer.weights().borrow(parse<Projection>("projection", projection, kProjectionNames), stack);
}

void backward(const Layer& layer, const Inputs& inputs, const Saved& saved, const View& grad_output,
              std::string_view rule_name, const Gradients& gradients) {
  const auto rule = parse<Rule>("backward rule", rule_name, std::array{"exact", "skip", "contract"});
  layer.backward(inputs, saved, grad_output, rule, gradients);
}

AdamWStep make_adamw_step(const View& weights, const View& codes, const View& exponents,
                          const AdamWSettings& settings) {
  return {active_tier(), weights, {codes, exponents}, settings};
}

}  // namespace

void bind_layer(py::module_& module) {
  module.attr("RANK_MULTIPLE") = kWidthMultiple;
  module.attr("MAX_RANK") = kMaxRank;
  module.attr("MAX_SLOTS") = kMaxSlots;
  module.attr("MOMENT_BLOCK") = kMomentBlock;
  module.def("empty", empty_tensor);
  py::class_<AdamWStep>(module, "AdamWStep")
      .def(py::init(&make_adamw_step), py::keep_alive<1, 2>(), py::keep_alive<1, 3>(), py::keep_alive<1, 4>())
      .def("run", &AdamWStep::run, WithoutGil());
  py::class_<Layer>(module, "Layer")
      .def(py::init(&make_layer), py::kw_only(), arg("experts"), arg("hidden"), arg("intermediate"), arg("activation"),
           arg("limit"), arg("up_limit"), arg("alpha"), arg("has_bias"), arg("threads"), arg("pools"),
           arg("numa_nodes"), py::arg_v("formats", std::array<Format, 3>{}, "..."), arg("plain") = false,
           arg("int8_products") = false)
      .def_property_readonly("preactivation_width", &Layer::preactivation_width)
      .def_property_readonly("weights", [](Layer& layer) -> WeightStore& { return layer.weights(); })
      .def("borrow", borrow, WithoutGil())
      .def("forward", &Layer::forward, WithoutGil())
      .def("backward", backward, WithoutGil());
}

}  // namespace kt::python
