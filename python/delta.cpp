// The gated delta rule.
#include "base/error.h"
#include "bindings.h"
#include "dense/delta_rule.h"
#include "dlpack.h"
#include "kernels/tiers.h"

namespace kt::python {
namespace {

namespace py = pybind11;

using DeltaCapsules = std::array<py::object, 10>;

delta::Tensors delta_tensors_of(const DeltaCapsules& capsules) {
  return std::apply([](const auto&... capsule) { return delta::Tensors{view_of(capsule)...}; }, capsules);
}

delta::Call delta_call_of(const DeltaCapsules& inputs, std::string_view gate, float epsilon, const py::object& saved) {
  require(gate == "silu" || gate == "sigmoid", "unknown gate \"", gate, "\"");
  return {delta_tensors_of(inputs), gate == "silu" ? delta::Gate::kSilu : delta::Gate::kSigmoid, epsilon,
          view_of(saved)};
}

void delta_forward(Runtime& runtime, const DeltaCapsules& inputs, std::string_view gate, float epsilon,
                   const py::object& saved, const py::object& output, const py::object& final_state) {
  const delta::Call call = delta_call_of(inputs, gate, epsilon, saved);
  const View output_view = view_of(output);
  const View state_view = view_of(final_state);
  without_gil([&] { delta::forward(runtime, active_tier(), call, output_view, state_view); });
}

void delta_backward(Runtime& runtime, const DeltaCapsules& inputs, std::string_view gate, float epsilon,
                    const py::object& saved, const py::object& grad_output, const py::object& grad_final_state,
                    const DeltaCapsules& grads) {
  const delta::Call call = delta_call_of(inputs, gate, epsilon, saved);
  const View output_view = view_of(grad_output);
  const View state_view = view_of(grad_final_state);
  const delta::Tensors grad_views = delta_tensors_of(grads);
  without_gil([&] { delta::backward(runtime, active_tier(), call, output_view, state_view, grad_views); });
}

}  // namespace

void bind_delta(py::module_& module) {
  module.attr("DELTA_SAVED_EVERY") = delta::kSavedEvery;
  module.def("delta_rule", delta_forward);
  module.def("delta_rule_backward", delta_backward);
}

}  // namespace kt::python
