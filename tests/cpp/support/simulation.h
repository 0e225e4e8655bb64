// Many cores in simulation. The real ops cut their work and hand it out through the real queues, but a task is not run:
// it takes the time that its stage's estimate gives.
#pragma once

#include <map>
#include <string>

#include "runtime/runtime.h"

namespace kt::test {

// In seconds, summed over the workers.
struct Usage {
  double busy = 0;
  double idle = 0;

  double idle_share() const { return idle / (busy + idle); }
};

struct Costs {
  // A core's rates. A piece of a task takes the longer of the times for its operations and for its bytes.
  double flops;
  double bytes;
  // Seconds for which workers are idle.
  double barrier = 5e-6;   // after each stage
  double cutting = 15e-9;  // for each task, before its stage begins
  double taking = 50e-9;   // for each task, during which its queue serves nobody else
};

class Simulation {
 public:
  // The machine has a pool on each node, and a worker on each core.
  Simulation(const std::vector<int>& cores_of_nodes, const Costs& costs);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }

  // Counts the stages of `ops` so many times.
  void repeat(Index times, const std::function<void()>& ops);

  const std::map<std::string, Usage>& stages() const { return stages_; }
  Usage total() const;

 private:
  Usage replay(const Queues& queues, const Estimate& estimate) const;

  Costs costs_;
  std::shared_ptr<Runtime> runtime_;
  Index times_ = 1;
  std::map<std::string, Usage> stages_;
};

}  // namespace kt::test
