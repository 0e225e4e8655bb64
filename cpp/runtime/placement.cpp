#include "runtime/placement.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "base/error.h"

namespace kt {
namespace {

// The rank's part of every node's cores, and of the CPU quota. Ranks share a core only if a node has too few.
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

const Node& find_node(const Machine& machine, int id) {
  const auto node = std::ranges::find(machine.nodes, id, &Node::id);
  if (node == machine.nodes.end()) {
    std::string usable;
    for (const Node& other : machine.nodes) usable += concat(usable.empty() ? "" : ", ", other.id);
    refuse("numa_nodes names node ", id, ", where this process has no CPU; it can use ", usable);
  }
  return *node;
}

std::vector<Pool> assign_nodes(const Machine& machine, const Placement& placement) {
  std::vector<Pool> pools;
  if (!placement.numa_nodes.empty()) {
    require(placement.pools == 0 || placement.pools == std::ssize(placement.numa_nodes),
            "numa_nodes must name one node for each of the ", placement.pools, " pools, not ",
            placement.numa_nodes.size());
    for (const int id : placement.numa_nodes) pools.push_back({{find_node(machine, id).id}});
    return pools;
  }
  const Index nodes = std::ssize(machine.nodes);
  pools.resize(placement.pools > 0 ? placement.pools : nodes);
  const Index count = std::ssize(pools);
  for (Index i = 0; i < std::max(nodes, count); ++i) pools[i % count].nodes.push_back(machine.nodes[i % nodes].id);
  return pools;
}

struct NodeUse {
  const Node* node = nullptr;
  std::vector<int> pools;
  int threads = 0;
};

}  // namespace

std::vector<int> PoolPlan::nodes_of(int pool) const {
  if (pool != kAllPools) return pools[pool].nodes;
  std::set<int> nodes;
  for (const Pool& each : pools) nodes.insert(each.nodes.begin(), each.nodes.end());
  return {nodes.begin(), nodes.end()};
}

PoolPlan plan_pools(const Machine& whole, const Placement& placement) {
  // A rank that names its nodes gets them whole.
  const Machine machine = placement.numa_nodes.empty() ? share_of_rank(whole) : whole;
  require(placement.threads >= 0 && placement.threads <= kMaxThreads, "the thread count must be from 0 (all cores) to ",
          kMaxThreads, ", not ", placement.threads);
  require(placement.pools >= 0 && placement.pools <= kMaxPools, "the pool count must be from 0 (one a node) to ",
          kMaxPools, ", not ", placement.pools);
  PoolPlan plan{.pools = assign_nodes(machine, placement), .threads = {}, .pin = machine.is_real};

  std::map<int, NodeUse> uses;
  int cores = 0;
  for (int pool = 0; pool < std::ssize(plan.pools); ++pool) {
    for (const int id : plan.pools[pool].nodes) {
      NodeUse& use = uses[id];
      use.node = &find_node(machine, id);
      if (use.pools.empty()) cores += use.node->cores;
      use.pools.push_back(pool);
    }
  }
  const int quota = machine.cpu_quota ? std::max(1, static_cast<int>(std::floor(*machine.cpu_quota))) : kMaxThreads;
  const int threads = placement.threads > 0 ? placement.threads : std::min(cores, quota);

  // Each thread goes to the node whose cores are least taken.
  for (int thread = 0; thread < threads; ++thread) {
    const auto load = [](const auto& entry) {
      return static_cast<double>(entry.second.threads) / entry.second.node->cores;
    };
    ++std::ranges::min_element(uses, {}, load)->second.threads;
  }
  plan.oversubscribed = threads > quota;
  for (const auto& [id, use] : uses) {
    const std::vector<int>& cpus = use.node->cpus;
    const bool crowded = use.threads > std::ssize(cpus);
    const bool one_each = use.threads >= use.node->cores && !crowded;
    plan.oversubscribed = plan.oversubscribed || crowded;
    for (int thread = 0; thread < use.threads; ++thread) {
      const int pool = use.pools[thread * use.pools.size() / use.threads];
      ++plan.pools[pool].threads;
      plan.threads.push_back({pool, one_each ? std::vector{cpus[thread]} : cpus});
    }
  }
  return plan;
}

}  // namespace kt
