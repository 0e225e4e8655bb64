#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace kt::python {

void bind_delta(pybind11::module_& module);
void bind_dense(pybind11::module_& module);
void bind_layer(pybind11::module_& module);
void bind_machine(pybind11::module_& module);
void bind_weights(pybind11::module_& module);

// Raises this thread's pending warnings from the core as RuntimeWarnings.
void flush_warnings();

// Runs `work` without the GIL. Anything that can wait for a runtime must go through here.
template <class Work>
void without_gil(const Work& work) {
  {
    const pybind11::gil_scoped_release released;
    work();
  }
  flush_warnings();
}

}  // namespace kt::python
