#pragma once

#include "kernels/tiers.h"

namespace kt::python {

// Python says which linear layers take 8-bit products, so that KT_PRODUCTS cannot give them to an output head.
inline Kernels linear_tier(bool int8_products) {
  Kernels kernels = active_tier(int8_products);
  if (!int8_products) kernels.int8 = nullptr;
  return kernels;
}

}  // namespace kt::python
