#pragma once

#include "gemm/workspace.h"

namespace kt {

// dY^T X, where X has few rows and the result is far larger than either. Writing it is then much of the work, so X is
// packed once, and the result comes in strips of whole rows, which lie together in memory.
class ShallowProduct {
 public:
  // With a panel of X and a tile of sums, a strip's part of dY stays in L1.
  static constexpr Index kStripRows = 48;

  // Beyond this, X leaves L2, and `Gemm` does as well.
  static bool suits(const Kernels& kernels, const Matrix& x);

  // `term` is a `dyt_x` that suits, and must outlive this. The thread holds a KernelScope, and runs no other product.
  ShallowProduct(const Kernels& kernels, Worker& worker, const Term& term);

  // At most kStripRows of the result's rows, into `to`, which is BF16 or FP32. Meanwhile `wanted` is prefetched.
  void run(Range rows, Rows to, const Blocks& wanted) const;

 private:
  Bf16* panel(Index number) const;

  const Kernels& kernels_;
  Worker& worker_;
  Workspace& space_;
  const Term& term_;
  Index depth_;  // padded
};

}  // namespace kt
