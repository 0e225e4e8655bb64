#pragma once

#include "bindings.h"
#include "moe/layer.h"

namespace kt::python {

// `Format`, and the layer's methods that store quantised matrices.
void bind_formats(pybind11::module_& module, pybind11::class_<Layer>& layer);

}  // namespace kt::python
