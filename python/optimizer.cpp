#include "optimizer.h"

#include "bindings.h"
#include "dlpack.h"
#include "kernels/tiers.h"

namespace kt::python {

void bind_optimizer(pybind11::module_& module) {
  namespace py = pybind11;
  const auto hold_step = [](const py::object& weights, const py::object& codes, const py::object& exponents,
                            double learning_rate, double beta1, double beta2, double epsilon, double weight_decay,
                            Index step, std::uint64_t seed) {
    const AdamWSettings settings{learning_rate, beta1, beta2, epsilon, weight_decay, step, seed};
    return HeldAdamWStep{{active_tier(), view_of(weights), {view_of(codes), view_of(exponents)}, settings},
                         py::make_tuple(weights, codes, exponents)};
  };
  const auto run_step = [](const HeldAdamWStep& held, Runtime& runtime, const py::object& gradients) {
    const View view = view_of(gradients);
    without_gil([&] { held.step.run(runtime, view); });
  };
  module.attr("MOMENT_BLOCK") = kMomentBlock;
  py::class_<HeldAdamWStep>(module, "AdamWStep").def(py::init(hold_step)).def("run", run_step);
}

}  // namespace kt::python
