// What a stage expects its tasks to cost. Only a simulation of more cores than there are asks for it.
#pragma once

#include <functional>
#include <vector>

#include "runtime/tasks.h"

namespace kt {

// A piece of one task.
struct Effort {
  static constexpr Index kNoTurn = -1;

  Index flops = 0;  // of BF16 products. An operation in FP32 counts as two
  Index bytes = 0;  // read or written outside the thread's own scratch
  // Pieces of a stage that have the same turn run one at a time, in the order of the queue. Turns are numbered from 0.
  Index turn = kNoTurn;
};

// Appends a task's pieces, in their order.
using Estimate = std::function<void(const Task&, std::vector<Effort>&)>;

// Of BF16 operands.
inline Effort product_effort(Index rows, Index depth, Index columns, Index bytes_per_result) {
  return {2 * rows * depth * columns, 2 * depth * (rows + columns) + rows * columns * bytes_per_result};
}

// For tasks that only move data.
inline Estimate bytes_per_row(Index bytes) {
  return [bytes](const Task& task, std::vector<Effort>& pieces) { pieces.push_back({0, task.rows.size() * bytes}); };
}

// Takes a stage in place of the threads. If it returns true, the caller runs the tasks as well.
using Simulator = std::function<bool(const char* stage, const Queues&, const Estimate&)>;

}  // namespace kt
