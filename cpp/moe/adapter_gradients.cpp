#include "moe/adapter_gradients.h"

#include <algorithm>
#include <cstring>

namespace kt {

void AdapterGradients::add(Projection projection, bool is_b, const View& target, Source narrow, Source wide) {
  if (!target) return;
  const Index rank = target.shape[is_b ? 2 : 1];
  const Index width = target.shape[is_b ? 1 : 2];
  const bool may_span_waves = pass_.routing.rows() > kRowBlock;
  terms_.push_back({projection, is_b, Restrided(target, target.type), std::move(narrow), std::move(wide), rank, width,
                    may_span_waves ? Buffer(rank * round_up(width, kPanel) * size_of(DType::kF32)) : Buffer()});
}

// As the left side of a product: [rank][rows], zero-padded to the tier's depth multiple.
Rows AdapterGradients::transpose_narrow(Engine& engine, const Term& term, Range rows) const {
  const Kernels& kernels = pass_.kernels;
  const Rows transposed{engine.space().transposed, kernels.operand, Workspace::kTransposedStride};
  const Rows scaled{engine.space().scaled, DType::kF32, term.rank};
  const Rows narrow = term.narrow(rows.begin);
  const float scale = pass_.adapters[term.projection].scale;
  const Index padded = round_up(rows.size(), kernels.depth_multiple);
  for (Index first = 0; first < padded; first += kRowMultiple) {
    const Index count = lesser(kRowMultiple, padded - first);
    for (Index i = 0; i < count; ++i) {
      auto* to = scaled.row<float>(i);
      if (first + i >= rows.size()) {
        std::fill_n(to, term.rank, 0.0F);
        continue;
      }
      const float weight = term.projection == kDown ? pass_.routing.weight_of_row()[rows.begin + first + i] : 1;
      const float* from = narrow.row<float>(first + i);
      std::transform(from, from + term.rank, to, [factor = scale * weight](float value) { return value * factor; });
    }
    kernels.transpose(scaled, transposed.from(0, first), count, term.rank);
  }
  return transposed;
}

// The task's piece that starts at `column` and `row`.
AdapterGradients::Piece AdapterGradients::piece_of(const Task& task, Index column, Index row) const {
  // A piece waits in L2 while the one before it is worked on.
  constexpr Index kMostElements = Index{1} << 16;
  const Term& term = terms_[task.item % std::ssize(terms_)];
  const Index fitting = Workspace::kSums / round_up(term.rank, kRowMultiple) - kWidthMultiple;
  const Index columns = lesser(fitting, kMostElements / lesser(task.rows.size(), kRowBlock)) / kPanel * kPanel;
  return {.term = &term,
          .segment = &pass_.wave().segments[task.item / std::ssize(terms_)],
          .rows = {row, lesser(row + kRowBlock, task.rows.end)},
          .columns = {column, std::min({column + columns, task.panels.end * kPanel, term.width})}};
}

void AdapterGradients::accumulate(Engine& engine, const Piece& piece, Rows narrow, RowFetcher next) const {
  constexpr Index kRowsAtOnce = 64;
  const Term& term = *piece.term;
  const auto [rows, columns] = std::pair(piece.rows, piece.columns);
  const Range all = pass_.routing.rows_of_expert(piece.segment->expert);
  const bool at_once = rows.size() == all.size();
  Rows sums{engine.space().sums, DType::kF32, at_once ? kPanel : round_up(columns.size(), kPanel) + kWidthMultiple};
  if (all.size() != piece.segment->rows.size()) {
    sums = Rows{term.carry.as<float>(), DType::kF32, round_up(term.width, kPanel)}.from(0, columns.begin);
  }
  const Rows wide = term.wide(rows.begin);
  const Rows target = term.target.view().matrix(piece.segment->expert);
  const Index panels = ceil_div(columns.size(), kPanel);
  const Index burst = ceil_div(next.lines(), panels * ceil_div(rows.size(), kRowsAtOnce));
  RowFetcher written = term.is_b ? RowFetcher(target.from(columns.begin), columns.size(), term.rank) : RowFetcher();

  for (Index column = columns.begin; column < columns.end; column += kPanel) {
    const Index width = lesser(kPanel, columns.end - column);
    const Rows panel_sums = sums.from(0, at_once ? 0 : column - columns.begin);
    if (!term.is_b) written = RowFetcher(target.from(0, column), term.rank, width);
    written.fetch(32);
    for (Index first = 0; first < rows.size(); first += kRowsAtOnce) {
      next.fetch(burst);
      engine.multiply(
          {.a = narrow.from(0, first),
           .b = {wide.from(first, column), lesser(kRowsAtOnce, rows.size() - first), width},
           .c = panel_sums,
           .rows = term.rank,
           .accumulate = rows.begin + first > all.begin,
           .b_mask = term.is_b ? DropMask() : pass_.adapters.mask(term.projection, rows.begin + first, column)});
    }
    if (rows.end < all.end) continue;
    if (term.is_b) {
      pass_.kernels.transpose(panel_sums, target.from(column), term.rank, width);
    } else {
      pass_.kernels.copy(panel_sums, target.from(0, column), term.rank, width, width, 1);
    }
  }
}

void AdapterGradients::run(Engine& engine, const Task& task) const {
  const auto first_piece = [this](const Task& of) { return piece_of(of, of.panels.begin * kPanel, of.rows.begin); };
  const auto fetcher = [](const Piece& piece) {
    return RowFetcher(piece.term->wide(piece.rows.begin).from(0, piece.columns.begin), piece.rows.size(),
                      piece.columns.size());
  };
  Rows narrow;
  for (Piece piece = first_piece(task); piece.columns.size() > 0;) {
    const Piece next = piece.rows.end < task.rows.end ? piece_of(task, piece.columns.begin, piece.rows.end)
                                                      : piece_of(task, piece.columns.end, task.rows.begin);
    const Task* next_task = next.columns.size() > 0 ? nullptr : engine.tasks().peek();
    if (narrow.data == nullptr || task.rows.size() > kRowBlock) {
      narrow = transpose_narrow(engine, *piece.term, piece.rows);
    }
    accumulate(engine, piece, narrow, fetcher(next_task != nullptr ? first_piece(*next_task) : next));
    piece = next;
  }
}

void AdapterGradients::accumulate_wave() {
  const std::vector<Segment>& segments = pass_.wave().segments;
  const Index term_count = std::ssize(terms_);
  std::vector<Task> items;
  for (Index segment = 0; segment < std::ssize(segments); ++segment) {
    for (Index term = 0; term < term_count; ++term) {
      items.push_back(
          {0, segment * term_count + term, segments[segment].rows, {0, ceil_div(terms_[term].width, kPanel)}});
    }
  }
  const Cutting cutting{.workers = std::ssize(pass_.lease.plan().seats), .depth = kPanel, .split_rows = false};
  pass_.for_each_task("backward.adapters", {cut_tasks(items, cutting)},
                      [this](Engine& engine, const Task& task) { run(engine, task); });
}

void AdapterGradients::finish(bool zero_all) {
  Queues idle(1);
  for (Index expert = 0; expert < pass_.shape.experts && !terms_.empty(); ++expert) {
    if (zero_all || pass_.routing.rows_of_expert(expert).size() == 0) idle[0].push_back({.item = expert});
  }
  pass_.lease.for_each("clear", idle, [this](const Task& task) {
    for (const Term& term : terms_) {
      const View& stack = term.target.view();
      const bool dense = stack.stride[1] == stack.shape[2];
      const Index bytes = (dense ? stack.shape[1] : 1) * stack.shape[2] * size_of(stack.type);
      for (Index row = 0; row < (dense ? 1 : stack.shape[1]); ++row)
        std::memset(stack.matrix(task.item).from(row).data, 0, bytes);
    }
  });
  for (const Term& term : terms_) term.target.scatter(pass_.lease, pass_.kernels);
}

}  // namespace kt
