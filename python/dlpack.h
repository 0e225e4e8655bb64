#pragma once

#include <pybind11/pybind11.h>

#include <string_view>
#include <vector>

#include "base/view.h"

namespace kt::python {

// Borrows the tensor in a DLPack capsule, which must outlive the view. None gives an empty view.
View view_of(const pybind11::handle& capsule);

// A capsule that owns an uninitialised tensor in recycled memory. `strides` are dense in some order, or empty.
pybind11::capsule empty_tensor(std::vector<Index> shape, std::vector<Index> strides, std::string_view dtype);

}  // namespace kt::python
