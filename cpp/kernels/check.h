#pragma once

#include "kernels/table.h"

namespace kt {

// Runs every kernel that computes a result on a few small inputs, and compares with the portable tier. Returns the name
// of the first that differs, or null. It guards against a compiler, a CPU or a hypervisor that the tests never saw.
const char* first_faulty_kernel(const Kernels& kernels);

}  // namespace kt
