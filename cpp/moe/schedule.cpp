#include "moe/schedule.h"

#include <algorithm>

namespace kt {
namespace {

// Below this a task is not worth handing to another thread.
constexpr Index kLeastMultiplyAdds = Index{1} << 19;

// Rows are never cut finer, so kernels for very few rows see an expert whole.
constexpr Index kLeastRows = 8;

// One of `parts` nearly equal parts, cut at multiples of kRowMultiple if they are that long. The last part has the
// ragged end, so the larger ones come last.
Range part_of_rows(Range rows, Index index, Index parts) {
  const Index unit = rows.size() >= parts * kRowMultiple ? kRowMultiple : kLeastRows;
  const Index units = ceil_div(rows.size(), unit);
  const Range from_end = Range{0, units}.part(parts - 1 - index, parts);
  return {rows.begin + (units - from_end.end) * unit, lesser(rows.begin + (units - from_end.begin) * unit, rows.end)};
}

// An expert with few rows waits for memory, and one with many leaves it idle. So the largest run beside the smallest:
// each end of the sorted items gets half of the time.
std::vector<Task> mix_large_and_small(std::vector<Task> items) {
  constexpr Index kRowsThatHideMemory = 24;
  std::ranges::stable_sort(items, {}, [](const Task& item) { return item.rows.size(); });
  std::vector<Task> mixed;
  mixed.reserve(items.size());
  Index lead_of_large = 0;
  for (Range left{0, std::ssize(items)}; left.size() > 0;) {
    const bool large = lead_of_large <= 0;
    const Task& item = mixed.emplace_back(items[large ? --left.end : left.begin++]);
    lead_of_large += (large ? 1 : -1) * std::max(item.rows.size(), kRowsThatHideMemory);
  }
  return mixed;
}

}  // namespace

std::vector<Wave> cut_waves(std::span<const Index> first_row_of_expert, Index capacity) {
  std::vector<Wave> waves;
  for (Index expert = 0; expert + 1 < std::ssize(first_row_of_expert); ++expert) {
    Range rest{first_row_of_expert[expert], first_row_of_expert[expert + 1]};
    while (rest.size() > 0) {
      if (waves.empty() || rest.end - waves.back().rows.begin > capacity)
        waves.push_back({{rest.begin, rest.begin}, {}});
      const Index end = rest.size() <= capacity ? rest.end : rest.begin + capacity / kRowBlock * kRowBlock;
      waves.back().segments.push_back({expert, {rest.begin, end}});
      waves.back().rows.end = rest.begin = end;
    }
  }
  return waves;
}

std::vector<Task> cut_tasks(std::span<const Task> items, const Cutting& cutting) {
  const Index least = ceil_div(kLeastMultiplyAdds, cutting.depth * kPanel);
  Index remaining = 0;
  for (const Task& item : items) remaining += cost_of(item);
  // The threads finish closely enough with such tasks, and finer ones would spend their time on reading weights again.
  const Index least_of_rows = remaining / (24 * cutting.workers);

  std::vector<Task> tasks;
  for (const Task& item : items) {
    const Index panel_cost = cost_of({.rows = item.rows, .panels = {0, 1}});
    for (Index panel = item.panels.begin; panel < item.panels.end;) {
      const Index target = std::max(least, cutting.workers > 1 ? remaining / (3 * cutting.workers) : remaining);
      const Range panels{panel, panel + std::clamp<Index>(target / panel_cost, 1, item.panels.end - panel)};
      const Index most_parts = cutting.split_rows ? std::max<Index>(item.rows.size() / kLeastRows, 1) : 1;
      const Index parts = lesser(ceil_div(panel_cost, std::max(target, least_of_rows)), most_parts);
      for (Index part = 0; part < parts; ++part) {
        tasks.push_back({item.pool, item.item, part_of_rows(item.rows, part, parts), panels});
      }
      remaining -= panel_cost * panels.size();
      panel = panels.end;
    }
  }
  return tasks;
}

Queues cut_stage(const Wave& wave, const std::vector<PoolWork>& work, Index threads) {
  // A pool's threads help the others once their own queue is empty, so even a lone thread's tasks must shrink.
  const Index workers = std::max(ceil_div(threads, std::ssize(work)), lesser(threads, 2));
  Queues queues;
  for (int pool = 0; pool < std::ssize(work); ++pool) {
    std::vector<Task> items;
    for (const auto& [expert, rows] : wave.segments) {
      const Index blocks = ceil_div(rows.size(), kRowBlock);
      for (Index block = 0; block < blocks; ++block) {
        items.push_back({pool, expert, part_of_rows(rows, block, blocks), work[pool].panels});
      }
    }
    queues.push_back(cut_tasks(mix_large_and_small(std::move(items)), {workers, work[pool].depth}));
  }
  return queues;
}

}  // namespace kt
