#pragma once

#include <vector>

#include "runtime/topology.h"

namespace kt {

inline constexpr int kMaxThreads = 4096;
inline constexpr int kMaxPools = 256;
// In place of a pool, for memory that every thread uses. Its pages go to each of the nodes in turn.
inline constexpr int kAllPools = -1;

// What the user asks for. Zero and empty mean: one pool for each usable node, one thread for each usable core.
struct Placement {
  int threads = 0;
  int pools = 0;
  std::vector<int> numa_nodes;  // one for each pool

  bool operator==(const Placement&) const = default;
};

struct Pool {
  std::vector<int> nodes;  // several only when there are fewer pools than nodes
  int threads = 0;         // none when there are fewer threads than pools: the other pools' threads do its work

  bool operator==(const Pool&) const = default;
};

struct Affinity {
  int pool = 0;
  // One CPU if the threads fill the node. Otherwise all of the node's, so that two small jobs do not pick the same
  // cores.
  std::vector<int> cpus;

  bool operator==(const Affinity&) const = default;
};

struct PoolPlan {
  std::vector<Pool> pools;
  std::vector<Affinity> threads;  // one for each thread
  bool pin = true;
  bool oversubscribed = false;

  // `pool` may be kAllPools.
  std::vector<int> nodes_of(int pool) const;

  bool operator==(const PoolPlan&) const = default;
};

PoolPlan plan_pools(const Machine& whole, const Placement& placement);

}  // namespace kt
