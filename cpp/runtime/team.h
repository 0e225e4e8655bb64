#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "runtime/host_team.h"
#include "runtime/placement.h"

namespace kt {

// The pinned threads of all pools, forked and joined together.
//
// The caller works too. It stands in for the thread whose CPU it is on, so it needs no pinning and no wake-up. A job
// waits only for threads that have joined it, so one that the system has not scheduled delays nobody. A host
// team of the same size stands in for all of them.
class Team {
 public:
  // `worker` is below worker_count() and is not in use by another thread. A job must not throw, and must leave no work
  // undone when it returns: other threads may never call it.
  using Job = std::function<void(int worker, int pool)>;

  explicit Team(PoolPlan plan);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  // One more than the threads: the last is the caller's.
  int worker_count() const { return static_cast<int>(plan_.threads.size()) + 1; }

  // One call at a time. With `alone`, the job is too small to share.
  void run(const Job& job, bool alone = false);

 private:
  void serve(int index);
  void stand_in(const Job& job, int index) const;
  void stop();
  int index_of_caller() const;
  int await_change(const std::atomic<int>& word, int old) const;

  PoolPlan plan_;
  HostTeam host_;
  const Job* job_ = nullptr;
  alignas(kCacheLine) std::atomic<int> jobs_started_ = 0;
  std::atomic<int> caller_index_ = -1;
  std::atomic<bool> stopping_ = false;
  alignas(kCacheLine) std::atomic<int> inside_ = 0;
  std::atomic<bool> open_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace kt
