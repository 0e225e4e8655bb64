#include "support/simulation.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <string_view>

#include "base/error.h"

namespace kt::test {

Simulation::Simulation(const std::vector<int>& cores_of_nodes, const Costs& costs) : costs_(costs) {
  Machine machine;
  machine.is_real = false;
  for (const int cores : cores_of_nodes)
    machine.nodes.push_back({static_cast<int>(machine.nodes.size()), cores, std::vector<int>(cores)});
  const auto simulate = [this](const char* stage, const Queues& queues, const Estimate& estimate) {
    require(static_cast<bool>(estimate), "the stage ", stage, " has no estimate");
    const auto [busy, idle] = replay(queues, estimate);
    stages_[stage].busy += static_cast<double>(times_) * busy;
    stages_[stage].idle += static_cast<double>(times_) * idle;
    return std::string_view(stage) == "route";  // the later stages are cut by its result
  };
  runtime_ = std::make_shared<Runtime>(plan_pools(machine, {}), simulate);
}

void Simulation::repeat(Index times, const std::function<void()>& ops) {
  const Index before = std::exchange(times_, times_ * times);
  if (times > 0) ops();
  times_ = before;
}

Usage Simulation::total() const {
  Usage total;
  for (const auto& [name, stage] : stages_) total = {total.busy + stage.busy, total.idle + stage.idle};
  return total;
}

// A piece waits only for tasks that were taken before its own, so a task's end is known as soon as it is taken.
Usage Simulation::replay(const Queues& queues, const Estimate& estimate) const {
  const std::vector<Affinity>& threads = runtime_->plan().threads;
  using Free = std::pair<double, int>;  // when, and in which pool
  std::priority_queue<Free, std::vector<Free>, std::greater<>> workers;
  for (const Affinity& thread : threads) workers.emplace(0, thread.pool);
  std::vector<double> queue_is_free(queues.size());
  std::vector<double> turn_is_free;
  std::vector<Effort> pieces;
  Dispatcher dispatcher(queues);
  double busy = 0;
  double serial = costs_.barrier;
  double end = 0;
  while (const Task* task = dispatcher.take(workers.top().second)) {
    auto [now, pool] = workers.top();
    workers.pop();
    serial += costs_.cutting;
    now = queue_is_free[task->pool] = std::max(now, queue_is_free[task->pool]) + costs_.taking;
    pieces.clear();
    estimate(*task, pieces);
    for (const auto& [flops, bytes, turn] : pieces) {
      const double seconds =
          std::max(static_cast<double>(flops) / costs_.flops, static_cast<double>(bytes) / costs_.bytes);
      busy += seconds;
      if (turn >= std::ssize(turn_is_free)) turn_is_free.resize(turn + 1);
      if (turn != Effort::kNoTurn) now = std::max(now, turn_is_free[turn]);
      now += seconds;
      if (turn != Effort::kNoTurn) turn_is_free[turn] = now;
    }
    workers.emplace(now, pool);
    end = std::max(end, now);
  }
  return {busy, (serial + end) * static_cast<double>(threads.size()) - busy};
}

}  // namespace kt::test
