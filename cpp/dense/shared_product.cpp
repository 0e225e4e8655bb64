#include "dense/shared_product.h"

#include <algorithm>

#include "gemm/gemm.h"

namespace kt {
namespace {

// Runs of panels shrink towards the end, so that the threads finish together. The tasks of a run follow each other, and
// share its weights in the last cache.
Queues tasks_of(std::span<const SharedProduct> products, Index threads) {
  constexpr Index kMostPanels = 16;
  const auto row_blocks = [](const SharedProduct& product) { return ceil_div(product.rows, kRowBlock); };
  Index left = 0;
  for (const SharedProduct& product : products) left += row_blocks(product) * ceil_div(product.width, kPanel);
  Queues queues(1);
  for (Index item = 0; item < std::ssize(products); ++item) {
    const Index blocks = row_blocks(products[item]);
    const Index panels = blocks > 0 ? ceil_div(products[item].width, kPanel) : 0;
    for (Range run; run.end < panels; left -= blocks * run.size()) {
      run = {run.end, lesser(panels, run.end + std::clamp<Index>(left / (2 * threads), 1, kMostPanels))};
      for (Index block = 0; block < blocks; ++block)
        queues[0].push_back({0, item, Range{0, products[item].rows}.part(block, blocks), run});
    }
  }
  return queues;
}

Term from_row(Term term, Index row) {
  term.a = term.a_is_transposed ? term.a.from(0, row) : term.a.from(row);
  for (DropMask* mask : {&term.a_mask, &term.mask}) {
    if (mask->row_keys != nullptr) *mask = mask->from(row, 0);
  }
  return term;
}

void write_tile(const Kernels& kernels, const SharedProduct& product, const Tile& tile, Index first_row) {
  const Index row = first_row + tile.rows.begin;
  const Index column = tile.panel * kPanel;
  const Index width = lesser(kPanel, product.width - column);
  const Rows& sums = tile.sums[0];
  if (product.transposes) return kernels.transpose(sums, product.target.from(column, row), tile.rows.size(), width);
  const Rows target = product.target.from(row, column);
  if (!product.adds) return kernels.copy(sums, target, tile.rows.size(), width, width, product.scale);
  constexpr std::array kOnes{1.0F, 1.0F};
  std::array<float, kPanel> before;  // NOLINT(cppcoreguidelines-pro-type-member-init): written first
  for (Index i = 0; i < tile.rows.size(); ++i) {
    kernels.copy(target.from(i), {before.data(), DType::kF32, 0}, 1, width, width, 1);
    const std::array<const float*, 2> both{before.data(), sums.row<float>(i)};
    kernels.sum_rows(both.data(), kOnes.data(), std::ssize(both), width, target.from(i));
  }
}

}  // namespace

void multiply_shared(Runtime::Lease& lease, const Kernels& kernels, const char* stage,
                     std::span<const SharedProduct> products) {
  lease.run(stage, tasks_of(products, std::ssize(lease.plan().threads)), [&](Worker& worker) {
    Gemm gemm(kernels, worker);
    const auto upcoming = [&]() -> Upcoming {
      const Task* next = worker.tasks.peek();
      if (next == nullptr) return {};
      const Term& first = products[next->item].terms.front();
      return {first.b, first.direction, next->panels};
    };
    while (const Task* task = worker.tasks.take()) {
      const SharedProduct& product = products[task->item];
      std::array<Term, kMaxTerms> terms;
      std::ranges::transform(product.terms, terms.begin(),
                             [task](const Term& term) { return from_row(term, task->rows.begin); });
      const auto write = [&](const Tile& tile) { write_tile(kernels, product, tile, task->rows.begin); };
      gemm.run({.terms = {terms.data(), product.terms.size()},
                .rows = task->rows.size(),
                .width = product.width,
                .panels = task->panels,
                .all_rows = product.rows,
                .epilogue = std::cref(write),
                .upcoming = std::cref(upcoming)});
    }
  });
}

}  // namespace kt
