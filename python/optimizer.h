#pragma once

#include <pybind11/pybind11.h>

#include "optim/adamw.h"

namespace kt::python {

// With the capsules that keep its tensors alive.
struct HeldAdamWStep {
  AdamWStep step;
  pybind11::tuple capsules;
};

void bind_optimizer(pybind11::module_& module);

}  // namespace kt::python
