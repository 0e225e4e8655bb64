#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "base/pages.h"
#include "base/range.h"

namespace kt {

// A block of one stage's work: some rows and some panels of one item, which is usually an expert.
struct Task {
  int pool = 0;
  Index item = 0;
  Range rows{};
  Range panels{};
};

// One queue for each pool, or a single one for work that belongs to none.
using Queues = std::vector<std::vector<Task>>;

// `items` items that need no finer description, as tasks with `rows` of at most `step` of them.
inline Queues even_tasks(Index items, Index step) {
  Queues queues(1);
  queues[0].reserve(ceil_div(items, step));
  for (Index first = 0; first < items; first += step) {
    queues[0].push_back({.item = first / step, .rows = {first, lesser(first + step, items)}});
  }
  return queues;
}

// Hands out each task once, in its queue's order.
class Dispatcher {
 public:
  explicit Dispatcher(const Queues& queues) : queues_(queues), taken_(queues.size()) {}

  // From `pool`'s queue, and from the others once that is empty. Null when none is left.
  const Task* take(int pool) {
    for (std::size_t tried = 0; tried < queues_.size(); ++tried) {
      const std::size_t queue = (pool + tried) % queues_.size();
      std::atomic<Index>& taken = taken_[queue].value;
      const Index count = std::ssize(queues_[queue]);
      if (taken.load(std::memory_order_relaxed) >= count) continue;
      if (const Index index = taken.fetch_add(1, std::memory_order_relaxed); index < count)
        return &queues_[queue][index];
    }
    return nullptr;
  }

 private:
  struct alignas(kCacheLine) Counter {
    std::atomic<Index> value = 0;
  };

  const Queues& queues_;
  std::vector<Counter> taken_;
};

// One thread's sequence of tasks.
class TaskStream {
 public:
  TaskStream(Dispatcher& dispatcher, int pool) : dispatcher_(dispatcher), pool_(pool) {}

  // Claims the next task early, to prefetch for it. Call it late: no other thread can take that task any more.
  const Task* peek() {
    if (next_ == nullptr) next_ = dispatcher_.take(pool_);
    return next_;
  }

  const Task* take() {
    peek();
    return std::exchange(next_, nullptr);
  }

 private:
  Dispatcher& dispatcher_;
  int pool_;
  const Task* next_ = nullptr;
};

}  // namespace kt
