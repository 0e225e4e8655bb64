#pragma once

#include "gemm/workspace.h"

namespace kt {

// One thread's matrix products. It multiplies a block of B while it prefetches the next, also from one product into the
// next, so the weights must not change during its life. docs/architecture.md draws the loops.
class Gemm {
 public:
  Gemm(const Kernels& kernels, Worker& worker)
      : scope_(kernels), kernels_(kernels), worker_(worker), space_(*reinterpret_cast<Workspace*>(worker.scratch)) {}

  void run(const Product& product);

  Worker& worker() const { return worker_; }
  // Free for the caller between products.
  std::span<float> spare() const { return space_.left; }

 private:
  class Loops;

  KernelScope scope_;
  const Kernels& kernels_;
  Worker& worker_;
  Workspace& space_;
  PackedAhead ahead_;
  LineQueue queue_;
};

}  // namespace kt
