// This machine's ceilings, and the cost of one fork and join.
#include <atomic>
#include <chrono>
#include <thread>

#include "common.h"
#include "moe/ceilings.h"

namespace kt::bench {
namespace {

void ceilings(benchmark::State& state, const Kernels& kernels) {
  Ceilings rates{};
  for ([[maybe_unused]] auto iteration : state) rates = measure_ceilings(*Runtime::get({}), kernels);
  state.counters["FLOP/s"] = rates.flops;
  state.counters["bytes/s"] = rates.bytes;
}

// Waits until every thread has arrived, so that none can do another's part.
void meet(std::atomic<int>& arrived, int threads) {
  ++arrived;
  while (arrived < threads) {
  }
}

// Threads never finish a stage together, so each fork follows a pause, which is not counted.
template <class ForkJoin>
void time_fork_join(benchmark::State& state, const ForkJoin& fork_join) {
  using Clock = std::chrono::steady_clock;
  for ([[maybe_unused]] auto iteration : state) {
    const auto start = Clock::now() + std::chrono::microseconds(state.range());
    while (Clock::now() < start) {
    }
    fork_join();
    state.SetIterationTime(std::chrono::duration<double>(Clock::now() - start).count());
  }
}

void fork_join_pools(benchmark::State& state) {
  const auto runtime = Runtime::get({});
  Runtime::Lease lease(*runtime);
  const int threads = static_cast<int>(lease.plan().threads.size());
  const Queues queues = even_tasks(threads, 1);
  time_fork_join(state, [&] {
    std::atomic<int> arrived = 0;
    lease.for_each("meet", queues, [&](const Task&) { meet(arrived, threads); });
  });
}

// As it would be under PyTorch: a team led from a thread of our own, while the main thread's is parked.
void fork_join_openmp(benchmark::State& state) {
  const int threads = static_cast<int>(Runtime::get({})->plan().threads.size());
  const auto region = [threads] {
    std::atomic<int> arrived = 0;
#pragma omp parallel num_threads(threads)
    meet(arrived, threads);
  };
  region();
  std::thread([&] { time_fork_join(state, region); }).join();
}

BENCHMARK(fork_join_pools)->ArgName("pause_us")->Arg(0)->Arg(50)->UseManualTime()->Iterations(5000);
BENCHMARK(fork_join_openmp)->ArgName("pause_us")->Arg(0)->Arg(50)->UseManualTime()->Iterations(5000);

void register_all() {
  for (const Kernels* tier : available_tiers()) {
    add(concat("ceilings/", tier->name), [=](benchmark::State& state) { ceilings(state, *tier); });
  }
}

}  // namespace
}  // namespace kt::bench

int main(int argc, char** argv) { return kt::bench::run(argc, argv, kt::bench::register_all); }
