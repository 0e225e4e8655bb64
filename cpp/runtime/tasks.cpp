#include "runtime/tasks.h"

namespace kt {

Queues even_tasks(Index items, Index step) {
  Queues queues(1);
  queues[0].reserve(ceil_div(items, step));
  for (Index first = 0; first < items; first += step) {
    queues[0].push_back({.item = first / step, .rows = {first, lesser(first + step, items)}});
  }
  return queues;
}

const Task* Dispatcher::take(int pool) {
  for (std::size_t tried = 0; tried < queues_.size(); ++tried) {
    const std::size_t queue = (pool + tried) % queues_.size();
    std::atomic<Index>& taken = taken_[queue].value;
    const Index count = std::ssize(queues_[queue]);
    if (taken.load(std::memory_order_relaxed) >= count) continue;
    if (const Index index = taken.fetch_add(1, std::memory_order_relaxed); index < count) return &queues_[queue][index];
  }
  return nullptr;
}

}  // namespace kt
