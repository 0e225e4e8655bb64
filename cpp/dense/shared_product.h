// One large product, shared out among a runtime's threads.
#pragma once

#include "gemm/product.h"
#include "runtime/runtime.h"

namespace kt {

struct SharedProduct {
  std::span<const Term> terms;  // of one output
  Index rows;
  Index width;
  Rows target;  // BF16 or FP32
  float scale = 1;
  bool transposes = false;  // the target is [width, rows]; then there is no scale
  bool adds = false;        // to what the target holds; then there is neither of the above
};

// Runs the products, which must not depend on each other. One with many rows should come last, since only the last
// one's rows are cut finer for idle threads. No bit depends on the number of threads.
void multiply_shared(Runtime::Lease& lease, const Kernels& kernels, const char* stage,
                     std::span<const SharedProduct> products);

}  // namespace kt
