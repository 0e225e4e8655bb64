#pragma once

#include "runtime/topology.h"

namespace kt {

// From the launcher's LOCAL_RANK and LOCAL_WORLD_SIZE. A rank that it has bound to CPUs of its own counts as alone.
LocalRank discover_local_rank(const Machine& machine);

// The rank's part of every node's cores, and of the CPU quota. Ranks share a core only if a node has too few.
Machine share_of_rank(Machine machine);

}  // namespace kt
