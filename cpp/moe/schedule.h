// Which rows go together, and how they are cut into tasks. Nothing here affects a result's bits.
#pragma once

#include <span>
#include <vector>

#include "gemm/product.h"
#include "runtime/tasks.h"

namespace kt {

// One expert's rows within a wave.
struct Segment {
  Index expert;
  Range rows;
};

// The rows that are in scratch together.
struct Wave {
  Range rows;
  std::vector<Segment> segments;
};

// Waves of whole experts. One with more than `capacity` rows starts a wave and is cut at multiples of kRowBlock, so at
// most one expert is ever unfinished. `capacity` is at least kRowBlock, or all the rows.
std::vector<Wave> cut_waves(std::span<const Index> first_row_of_expert, Index capacity);

struct Cutting {
  Index workers;
  Index depth;  // multiply-adds for one element of a panel
  bool split_rows = true;
};

// The time of a task in rows x panels; fetching a panel costs about as much as a few more rows.
inline Index cost_of(const Task& task) { return (task.rows.size() + 4) * task.panels.size(); }

// Cuts whole items into tasks that shrink towards the end, so that threads stream long runs of weights at first, and
// finish together. Rows are split last, since each part reads the weights again.
std::vector<Task> cut_tasks(std::span<const Task> items, const Cutting& cutting);

// What one pool does for every row of a stage.
struct PoolWork {
  Range panels;
  Index depth;
};

// A queue for each pool, covering every expert of the wave. A task's `item` is the expert.
Queues cut_stage(const Wave& wave, const std::vector<PoolWork>& work, Index threads);

}  // namespace kt
