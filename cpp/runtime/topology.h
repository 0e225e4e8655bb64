#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/pages.h"

namespace kt {

// A NUMA node with the CPUs that this process may use on it: one of each core first, then their SMT siblings.
struct Node {
  int id = 0;
  int cores = 0;
  std::vector<int> cpus;
};

// One of `count` processes of a job that have the same CPUs.
struct LocalRank {
  int index = 0;
  int count = 1;
};

struct Machine {
  std::vector<Node> nodes;  // only those with a usable CPU
  std::optional<double> cpu_quota;
  bool has_hwloc = false;
  bool is_real = true;  // false under HWLOC_SYNTHETIC or HWLOC_XMLFILE: there is nothing to bind to
  LocalRank local_rank{};
};

Machine discover_machine();

// Asks that untouched pages land on `nodes`, interleaved if there are several. A refusal warns once.
void bind_memory(const Pages& pages, std::span<const int> nodes);

void warn_binding_refused(const char* what, int error);

}  // namespace kt
