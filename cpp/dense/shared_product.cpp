#include "dense/shared_product.h"

#include <algorithm>

#include "base/buffer.h"
#include "gemm/gemm.h"

namespace kt {
namespace {

// Some panels of a product.
struct Part {
  SharedProduct product;
  Range panels;
};

// Cuts the rows of the last `count` tasks, which would otherwise keep only that many threads busy. Every piece reads
// the weights again, so the pieces are as few as will do.
void share_last_round(std::vector<Task>& tasks, Index count, Index threads) {
  constexpr Index kLeastRows = 2 * kRowMultiple;
  constexpr Index kRowsOfOverhead = 8;
  const Index rows = tasks.back().rows.size();
  const auto duration = [&](Index pieces) {
    return ceil_div(count * pieces, threads) * (ceil_div(rows, pieces) + kRowsOfOverhead);
  };
  Index pieces = 1;
  for (Index more = 2; more <= rows / kLeastRows; ++more) pieces = duration(more) < duration(pieces) ? more : pieces;
  if (pieces == 1) return;
  const std::vector<Task> last(tasks.end() - count, tasks.end());
  tasks.resize(tasks.size() - count);
  for (const Task& task : last) {
    for (Index piece = 0; piece < pieces; ++piece)
      tasks.push_back({0, task.item, task.rows.part(piece, pieces), task.panels});
  }
}

// Runs of panels shrink towards the end, so that the threads finish together. The tasks of a run follow each other, and
// share its weights in the last cache.
Queues tasks_of(std::span<const Part> parts, Index threads) {
  constexpr Index kMostPanels = 64;
  const auto row_blocks = [](const Part& part) { return ceil_div(part.product.rows, kRowBlock); };
  Index left = 0;
  for (const Part& part : parts) left += row_blocks(part) * part.panels.size();
  Queues queues(1);
  for (Index item = 0; item < std::ssize(parts); ++item) {
    const auto& [product, panels] = parts[item];
    const Index blocks = row_blocks(parts[item]);
    for (Range run{0, panels.begin}; run.end < panels.end; left -= blocks * run.size()) {
      run = {run.end, lesser(panels.end, run.end + std::clamp<Index>(left / (2 * threads), 1, kMostPanels))};
      for (Index block = 0; block < blocks; ++block)
        queues[0].push_back({0, item, Range{0, product.rows}.part(block, blocks), run});
    }
  }
  if (parts.empty()) return queues;
  const Index last_item = std::ssize(parts) - 1;
  const Index left_over = row_blocks(parts.back()) * parts.back().panels.size() % threads;
  share_last_round(queues[0], lesser(left_over, std::ranges::count(queues[0], last_item, &Task::item)), threads);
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
  const Rows result = product.transposes ? product.target.from(0, first_row) : product.target.from(first_row);
  if (!product.adds) return tile.write(kernels, result, product.width, product.transposes, product.scale);
  const Index width = lesser(kPanel, product.width - tile.panel * kPanel);
  const Rows target = result.from(tile.rows.begin, tile.panel * kPanel);
  std::array<float, kPanel> before;  // NOLINT(cppcoreguidelines-pro-type-member-init): written first
  for (Index i = 0; i < tile.rows.size(); ++i) {
    kernels.copy(target.from(i), {before.data(), DType::kF32, 0}, 1, width, width, 1);
    kernels.add_rows(before.data(), tile.sums[0].row<float>(i), width, target.from(i));
  }
}

void multiply_parts(Runtime::Lease& lease, const Kernels& kernels, const char* stage, std::span<const Part> parts) {
  const auto multiply = [&](Worker& worker) {
    Gemm gemm(kernels, worker);
    const auto upcoming = [&]() -> Upcoming {
      const Task* next = worker.tasks.peek();
      if (next == nullptr) return {};
      const Term& first = parts[next->item].product.terms.front();
      return {first.b, first.direction, next->panels};
    };
    while (const Task* task = worker.tasks.take()) {
      const SharedProduct& product = parts[task->item].product;
      std::array<Term, kMaxTerms> terms;
      std::ranges::transform(product.terms, terms.begin(),
                             [task](const Term& term) { return from_row(term, task->rows.begin); });
      const auto write = [&](const Tile& tile) { write_tile(kernels, product, tile, task->rows.begin); };
      gemm.run({.terms = {terms.data(), product.terms.size()},
                .rows = task->rows.size(),
                .width = terms[0].b.is_plain() ? product.width : round_up(product.width, kPanel),
                .panels = task->panels,
                .all_rows = product.rows,
                .epilogue = std::cref(write),
                .upcoming = std::cref(upcoming)});
    }
  };
  const auto estimate = [parts](const Task& task, std::vector<Effort>& pieces) {
    const SharedProduct& product = parts[task.item].product;
    Index depth = 0;
    for (const Term& term : product.terms) depth += unpadded_depth(term);
    pieces.push_back(product_effort(task.rows.size(), depth, lesser(task.panels.size() * kPanel, product.width),
                                    size_of(product.target.type)));
  };
  lease.run(stage, tasks_of(parts, std::ssize(lease.plan().threads)), multiply, estimate);
}

// Every block of rows would pack a plain B again.
bool gains_by_packing_once(const SharedProduct& product) {
  constexpr Index kLeastRows = 3 * kRowBlock;
  const Term& first = product.terms.front();
  const bool is_shallow = unpadded_depth(first) <= kPanel / 2;  // A packed B has whole blocks.
  return product.rows >= kLeastRows && product.width > kPanel && !is_shallow && first.b.is_plain() &&
         first.b_mask.row_keys == nullptr;
}

// `packed` is a slice of what the term multiplies by, as a matrix to go forward through.
void pack_term(Runtime::Lease& lease, const Kernels& kernels, const char* stage, const Term& term,
               const Matrix& packed) {
  const bool forward = term.direction == Direction::kForward;
  // A task reads long runs of a few rows, as far as that leaves a task for each thread.
  const Range panels = packed.out_blocks();
  const Index blocks = ceil_div(panels.size() * packed.in_blocks().size(), std::ssize(lease.plan().threads));
  const Index panels_per_task = forward ? 1 : lesser(panels.size(), blocks);
  const Index depth_per_task = forward ? lesser(kMaxDepthStep, blocks * kPanel) : kPanel;
  Queues queues(1);
  for (Index panel = panels.begin; panel < panels.end; panel += panels_per_task) {
    for (Index first = 0; first < packed.in(); first += depth_per_task)
      queues[0].push_back({.rows = {first, lesser(first + depth_per_task, packed.in())},
                           .panels = {panel, lesser(panel + panels_per_task, panels.end)}});
  }
  const auto pack = [&](const Task& task) {
    for (Index panel = task.panels.begin; panel < task.panels.end; ++panel) {
      const Submatrix source = term.b.submatrix(term.direction, {panel, panel + 1}, task.rows);
      (forward ? kernels.pack_columns
               : kernels.pack_rows)({source.rows, task.rows.size(), forward ? source.count : source.length,
                                     reinterpret_cast<Bf16*>(packed.block(panel, task.rows.begin / kPanel)),
                                     round_up(task.rows.size(), kPanel), kPanel});
    }
  };
  lease.for_each(stage, queues, pack, bytes_per_row(2 * panels_per_task * kPanel * size_of(DType::kBf16)));
}

// Integer products take whole blocks of the depth. Returns the memory of the term's new A, if it needs one.
Buffer pad_for_integers(Runtime::Lease& lease, const Kernels& kernels, const char* stage, Term& term, Index rows) {
  const Index depth = unpadded_depth(term);
  const Index padded = round_up(depth, kPanel);
  if (kernels.int16 == nullptr || depth == padded || depth < kPanel || !term.has_plain_a()) return {};
  Buffer memory(rows * padded * size_of(term.a.type));
  const Rows given = std::exchange(term.a, {memory.as<void>(), term.a.type, padded});
  term.a_is_padded = true;
  const auto pad = [&](const Task& task) {
    kernels.copy(given.from(task.rows.begin), term.a.from(task.rows.begin), task.rows.size(), depth, padded, 1);
  };
  lease.for_each(stage, even_tasks(rows, kRowMultiple), pad, bytes_per_row(2 * padded * size_of(given.type)));
  return memory;
}

// A slice of the weights should stay in the last caches, and give each thread many tasks. The parts that are `waiting`
// run with the first slice.
void multiply_packing_once(Runtime::Lease& lease, const Kernels& kernels, const char* stage, SharedProduct product,
                           std::vector<Part>& waiting) {
  constexpr Index kLeastPanels = 8;
  const Index slice_bytes = std::max<Index>(std::ssize(lease.plan().threads), 8) << 20;
  const Term plain = product.terms.front();
  std::vector<Term> terms(product.terms.begin(), product.terms.end());
  product.terms = terms;
  const Buffer padded_a = pad_for_integers(lease, kernels, stage, terms[0], product.rows);
  const Matrix whole = Matrix::packed({}, product.width, plain.b.depth(plain.direction).size());
  const Index slices = lesser(ceil_div(whole.bytes(), slice_bytes), ceil_div(whole.out_blocks().size(), kLeastPanels));
  for (Index index = 0; index < slices; ++index) {
    const Matrix slice = whole.slice(whole.out_blocks().part(index, slices), whole.in_blocks());
    terms[0].b = slice.at(lease.scratch(kAllPools, slice.bytes()));
    terms[0].direction = Direction::kForward;
    pack_term(lease, kernels, stage, plain, terms[0].b);
    waiting.push_back({product, slice.out_blocks()});
    multiply_parts(lease, kernels, stage, std::exchange(waiting, {}));
  }
}

}  // namespace

void multiply_shared(Runtime::Lease& lease, const Kernels& kernels, const char* stage,
                     std::span<const SharedProduct> products) {
  std::vector<Part> together;
  for (const SharedProduct& product : products) {
    if (gains_by_packing_once(product)) {
      multiply_packing_once(lease, kernels, stage, product, together);
    } else if (product.rows > 0) {
      together.push_back({product, {0, ceil_div(product.width, kPanel)}});
    }
  }
  multiply_parts(lease, kernels, stage, together);
}

}  // namespace kt
