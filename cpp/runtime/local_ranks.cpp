#include "runtime/local_ranks.h"

#include <sched.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <cstring>

#include "runtime/cpu_set.h"

namespace kt {
namespace {

// -1 if it is unset or no number.
int number_in(const char* variable) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  int value = -1;
  if (text != nullptr) std::from_chars(text, text + std::strlen(text), value);
  return value;
}

bool has_fewer_cpus_than_parent(const Machine& machine) {
  CpuSet parent;
  if (sched_getaffinity(getppid(), CpuSet::kBytes, parent.get()) != 0) return false;
  Index own = 0;
  for (const Node& node : machine.nodes) own += std::ssize(node.cpus);
  return own < CPU_COUNT_S(CpuSet::kBytes, parent.get());
}

}  // namespace

LocalRank discover_local_rank(const Machine& machine) {
  const LocalRank rank{number_in("LOCAL_RANK"), number_in("LOCAL_WORLD_SIZE")};
  if (rank.index < 0 || rank.index >= rank.count) return {};
  return machine.is_real && has_fewer_cpus_than_parent(machine) ? LocalRank{} : rank;
}

Machine share_of_rank(Machine machine) {
  const auto [index, count] = std::exchange(machine.local_rank, {});
  if (count == 1) return machine;
  if (machine.cpu_quota) *machine.cpu_quota /= count;
  for (Node& node : machine.nodes) {
    const Range cores = node.cores < count ? Range{index % node.cores, index % node.cores + 1}
                                           : Range{0, node.cores}.part(index, count);
    std::vector<int> cpus(node.cpus.begin() + cores.begin, node.cpus.begin() + cores.end);
    // Siblings come in the order of their cores. If cores have unequal numbers of them, none is taken.
    if (std::ssize(node.cpus) % node.cores == 0) {
      const Index each = std::ssize(node.cpus) / node.cores - 1;
      const auto siblings = node.cpus.begin() + node.cores;
      cpus.insert(cpus.end(), siblings + cores.begin * each, siblings + cores.end * each);
    }
    node = {node.id, static_cast<int>(cores.size()), std::move(cpus)};
  }
  return machine;
}

}  // namespace kt
