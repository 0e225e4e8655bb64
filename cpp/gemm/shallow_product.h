#pragma once

#include <cstddef>

#include "gemm/left_side.h"

namespace kt {

// dY^T X, where X has few rows and the result is far larger than either. Writing it is then much of the work, so X is
// packed once, and the result comes in strips of whole rows, which lie together in memory.
class ShallowProduct {
 public:
  // With a panel of X and a tile of sums, a strip's part of dY stays in L1.
  static constexpr Index kStripRows = 48;

  // Beyond this, X leaves L2, and `Gemm` does as well.
  static bool suits(const Kernels& kernels, const Matrix& x) {
    const Index depth = round_up(x.out(), kernels.depth_multiple);
    return depth <= kMaxDepth && depth * round_up(x.in(), kPanel) * size_of(DType::kBf16) <= kPanelBytes;
  }

  // `term` is a `dyt_x` that suits, and must outlive this. The thread holds a KernelScope, and runs no other product.
  ShallowProduct(const Kernels& kernels, Worker& worker, const Term& term)
      : kernels_(kernels),
        worker_(worker),
        space_(*reinterpret_cast<Workspace*>(worker.scratch)),
        term_(term),
        depth_(round_up(term.b.out(), kernels.depth_multiple)) {
    for (Index number = 0; number < term.b.in_blocks().end; ++number) {
      const Submatrix part = term.b.submatrix(Direction::kBackward, {number, number + 1}, {0, term.b.out()});
      kernels.pack_rows(
          {part.rows, part.count, part.length, panel(number), depth_, round_up(part.length, kWidthMultiple)});
    }
  }

  // At most kStripRows of the result's rows, into `to`, which is BF16 or FP32. Meanwhile `wanted` is prefetched.
  void run(Range rows, Rows to, const Blocks& wanted) const {
    LeftSide dy(kernels_, term_, LeftForm::kOperand, rows);
    dy.select({0, term_.b.out()}, reinterpret_cast<std::byte*>(space_.panel), true, space_);
    const Rows sums{space_.term, DType::kF32, kPanel};
    const Index panels = term_.b.in_blocks().end;
    const Index share = wanted.bytes / panels;
    // Kernels prefetch only over whole blocks, so those get a call of their own.
    const Index whole = depth_ / kPanel * kPanel;
    const Index runs = kernels_.passes(rows.size()) * whole / kPanel;
    for (Index number = 0; number < panels; ++number) {
      const Index columns = lesser(kPanel, term_.b.in() - number * kPanel);
      const Index width = round_up(columns, kWidthMultiple);
      Prefetcher prefetcher({wanted.first + number * share, wanted.stride, share, wanted.count}, runs);
      for (const Range step : {Range{0, whole}, Range{whole, depth_}}) {
        if (step.size() == 0) continue;
        kernels_.multiply({dy.rows_at(step.begin), panel(number) + step.begin * width, sums, rows.size(), step.size(),
                           width, step.begin > 0},
                          prefetcher);
      }
      kernels_.copy(sums, to.from(0, number * kPanel), rows.size(), columns, columns, 1);
      worker_.work.flops += 2 * rows.size() * depth_ * width;
    }
  }

 private:
  // The panels of X take the place of a product's packed A and of its sums, and dY's strip that of a panel.
  static constexpr Index kPanelBytes = offsetof(Workspace, term) - offsetof(Workspace, left);
  static constexpr Index kMaxDepth = 8 * kPanel;
  static_assert(kStripRows * (kMaxDepth + kPanel) * sizeof(float) <= sizeof(Workspace::panel));
  static_assert(kStripRows <= kRowBlock);

  Bf16* panel(Index number) const {
    return reinterpret_cast<Bf16*>(worker_.scratch + offsetof(Workspace, left)) + number * depth_ * kPanel;
  }

  const Kernels& kernels_;
  Worker& worker_;
  Workspace& space_;
  const Term& term_;
  Index depth_;  // padded
};

}  // namespace kt
