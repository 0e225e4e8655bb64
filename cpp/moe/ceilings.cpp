#include "moe/ceilings.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "base/process.h"

namespace kt {
namespace {

template <class Round>
double best_rate(const Round& round) {
  constexpr int kRounds = 5;
  double best = 0;
  for (int i = 0; i < kRounds; ++i) {
    const auto start = std::chrono::steady_clock::now();
    const auto amount = static_cast<double>(round());
    best = std::max(best, amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

double measure_flops(Runtime::Lease& lease, const Kernels& kernels) {
  constexpr Index kTasksPerThread = 4;
  const Queues queues = even_tasks(kTasksPerThread * std::ssize(lease.plan().threads), 1);
  return best_rate([&] {
    std::atomic<Index> flops = 0;
    lease.for_each("ceilings", queues, [&](const Task&) { flops += kernels.peak(); });
    return flops.load();
  });
}

double measure_bytes(Runtime& runtime, Runtime::Lease& lease) {
  constexpr Index kChunk = Index{8} << 20;
  const Index threads = std::ssize(lease.plan().threads);
  const Index pools = std::ssize(lease.plan().pools);
  const Index chunks = ceil_div(std::max<Index>(128, 8 * threads), pools);
  require_memory("measuring the bandwidth", pools * chunks * kChunk);
  std::vector<Pages> memory;
  Queues queues(pools);
  for (int pool = 0; pool < pools; ++pool) {
    memory.push_back(runtime.allocate(pool, chunks * kChunk));
    for (Index chunk = 0; chunk < chunks; ++chunk) queues[pool].push_back({.pool = pool, .item = chunk});
  }
  const auto chunk_of = [&](const Task& task) { return memory[task.pool].data() + task.item * kChunk; };
  lease.for_each("ceilings", queues, [&](const Task& task) { std::memset(chunk_of(task), 1, kChunk); });
  return best_rate([&] {
    lease.for_each("ceilings", queues, [&](const Task& task) {
      const volatile std::byte* chunk = chunk_of(task);
      for (Index line = 0; line < kChunk; line += kCacheLine) [[maybe_unused]]
        const std::byte value = chunk[line];
    });
    return pools * chunks * kChunk;
  });
}

}  // namespace

Ceilings measure_ceilings(Runtime& runtime, const Kernels& kernels) {
  Runtime::Lease lease(runtime);
  return {measure_flops(lease, kernels), measure_bytes(runtime, lease)};
}

}  // namespace kt
