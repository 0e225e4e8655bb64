#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "runtime/effort.h"
#include "runtime/placement.h"
#include "runtime/profile.h"
#include "runtime/tasks.h"

namespace kt {

// Each thread's private scratch: one huge page, which covers the sets of L2 evenly.
inline constexpr Index kWorkerScratchBytes = Index{2} << 20;

// One thread's part in a stage.
struct Worker {
  TaskStream tasks;
  std::byte* scratch;
  Work work{};
};

// Threads and scratch, shared by every layer with the same plan.
class Runtime {
 public:
  class Lease;

  static std::shared_ptr<Runtime> get(const Placement& placement);

  // With a `simulator`, it starts no threads.
  explicit Runtime(PoolPlan plan, Simulator simulator = {});
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  const PoolPlan& plan() const { return plan_; }

  // A second set of threads with the same plan, for filling and unpacking weights while a step holds this one.
  // A thread that has called `load_alone` gets a runtime that is only itself.
  Runtime& loader();

  // For a thread that is one of several that fill weights side by side, each a whole matrix at a time.
  static void load_alone();
  static bool loads_alone();

  // Untouched memory on the nodes of `pool`, which may be kAllPools.
  Pages allocate(int pool, Index bytes) const;

 private:
  struct State;

  State& state();

  PoolPlan plan_;
  Simulator simulator_;
  std::unique_ptr<State> state_;
  std::unique_ptr<Runtime> loader_;
};

// The sole use of a runtime for one call. Other callers wait.
class Runtime::Lease {
 public:
  explicit Lease(Runtime& runtime);

  const PoolPlan& plan() const { return runtime_.plan(); }

  // Holds whatever an earlier call left. A second request for the same pool replaces the first. kAllPools has scratch
  // of its own, unless there is only one pool.
  std::byte* scratch(int pool, Index bytes);

  // Runs `body` on the threads, and returns when all are done. It must drain `Worker::tasks`, and must not throw.
  void run(const char* stage, const Queues& queues, const std::function<void(Worker&)>& body,
           const Estimate& estimate = {});

  void for_each(const char* stage, const Queues& queues, const std::function<void(const Task&)>& body,
                const Estimate& estimate = {});

 private:
  Runtime& runtime_;
  State& state_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace kt
