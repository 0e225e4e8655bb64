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

void AdapterGradients::accumulate(Engine& engine, const Term& term, const Segment& segment, Range columns) const {
  const Range all = pass_.routing.rows_of_expert(segment.expert);
  const Rows sums =
      all.size() == segment.rows.size()
          ? Rows{engine.space().sums, DType::kF32, round_up(columns.size(), kPanel) + kWidthMultiple}
          : Rows{term.carry.as<float>(), DType::kF32, round_up(term.width, kPanel)}.from(0, columns.begin);
  for (Index first = segment.rows.begin; first < segment.rows.end; first += kRowBlock) {
    const Range rows{first, lesser(first + kRowBlock, segment.rows.end)};
    const Dense wide{term.wide(first).from(0, columns.begin), rows.size(), columns.size()};
    prefetch(wide.panel(0));
    engine.multiply({.a = transpose_narrow(engine, term, rows),
                     .b = wide,
                     .c = sums,
                     .rows = term.rank,
                     .accumulate = first > all.begin,
                     .b_mask = term.is_b ? DropMask() : pass_.adapters.mask(term.projection, first, columns.begin)});
  }
  if (segment.rows.end < all.end) return;
  const Rows target = term.target.view().matrix(segment.expert);
  if (term.is_b) {
    pass_.kernels.transpose(sums, target.from(columns.begin), term.rank, columns.size());
  } else {
    pass_.kernels.copy(sums, target.from(0, columns.begin), term.rank, columns.size(), columns.size(), 1);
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
  pass_.for_each_task("backward.adapters", {cut_tasks(items, cutting)}, [&](Engine& engine, const Task& task) {
    constexpr Index kMostColumns = 16 * kPanel;
    const Term& term = terms_[task.item % term_count];
    const Index fitting = (Workspace::kSums / round_up(term.rank, kRowMultiple) - kWidthMultiple) / kPanel * kPanel;
    const Index step = lesser(fitting, kMostColumns);
    const Index end = lesser(task.panels.end * kPanel, term.width);
    for (Index column = task.panels.begin * kPanel; column < end; column += step) {
      accumulate(engine, term, segments[task.item / term_count], {column, lesser(column + step, end)});
    }
  });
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
