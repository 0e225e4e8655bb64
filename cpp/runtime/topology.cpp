#include "runtime/topology.h"

#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <system_error>

#include "base/error.h"
#include "base/process.h"
#include "runtime/cpu_set.h"

#ifdef KT_HAVE_HWLOC
#include <hwloc.h>
#endif

namespace kt {
namespace {

// With OMP_PROC_BIND set, an OpenMP runtime (PyTorch's) pins the thread that loads it to one core. Its places still
// cover what the process was given.
void add_openmp_places(std::set<int>& cpus) {
  void* gomp = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [gomp](const char* name) { return dlsym(gomp != nullptr ? gomp : RTLD_DEFAULT, name); };
  const auto place_count = reinterpret_cast<int (*)()>(find("omp_get_num_places"));
  const auto cpu_count = reinterpret_cast<int (*)(int)>(find("omp_get_place_num_procs"));
  const auto cpu_ids = reinterpret_cast<void (*)(int, int*)>(find("omp_get_place_proc_ids"));
  const auto binding = reinterpret_cast<int (*)()>(find("omp_get_proc_bind"));
  if (place_count != nullptr && cpu_count != nullptr && cpu_ids != nullptr && binding != nullptr && binding() != 0) {
    for (int place = 0; place < place_count(); ++place) {
      std::vector<int> ids(cpu_count(place));
      cpu_ids(place, ids.data());
      cpus.insert(ids.begin(), ids.end());
    }
  }
  if (gomp != nullptr) dlclose(gomp);
}

std::set<int> usable_cpus() {
  CpuSet mask;
  std::set<int> cpus;
  if (sched_getaffinity(0, CpuSet::kBytes, mask.get()) != 0) return {std::max(sched_getcpu(), 0)};
  for (int cpu = 0; cpu < CpuSet::kCapacity; ++cpu) {
    if (mask.contains(cpu)) cpus.insert(cpu);
  }
  add_openmp_places(cpus);
  return cpus;
}

#ifdef KT_HAVE_HWLOC

// Null if hwloc cannot read this machine.
hwloc_topology_t topology() {
  static hwloc_topology* const loaded = []() -> hwloc_topology_t {
    hwloc_topology_t result = nullptr;
    if (hwloc_topology_init(&result) != 0) return nullptr;
#if HWLOC_API_VERSION >= 0x00020500
    // Older versions move this thread from CPU to CPU as they look, and then move it back.
    hwloc_topology_set_flags(result, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
#endif
    if (hwloc_topology_load(result) == 0) return result;
    hwloc_topology_destroy(result);
    return nullptr;
  }();
  return loaded;
}

// The first node near a CPU. Later ones with the same CPUs are memory expanders, without cores of their own.
int node_of(hwloc_obj_t cpu) {
  hwloc_obj_t node = nullptr;
  while ((node = hwloc_get_next_obj_by_type(topology(), HWLOC_OBJ_NUMANODE, node)) != nullptr) {
    if (hwloc_bitmap_isset(node->cpuset, cpu->os_index) != 0) return static_cast<int>(node->os_index);
  }
  return hwloc_bitmap_first(hwloc_topology_get_topology_nodeset(topology()));
}

void read_nodes(const std::set<int>& usable, Machine& machine) {
  if (topology() == nullptr) return;
  machine.is_real = hwloc_topology_is_thissystem(topology()) != 0;
  std::map<int, Node> nodes;
  std::set<hwloc_obj_t> seen_cores;
  hwloc_obj_t cpu = nullptr;
  while ((cpu = hwloc_get_next_obj_by_type(topology(), HWLOC_OBJ_PU, cpu)) != nullptr) {
    const int id = static_cast<int>(cpu->os_index);
    if (machine.is_real && !usable.contains(id)) continue;
    Node& node = nodes[node_of(cpu)];
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(topology(), HWLOC_OBJ_CORE, cpu);
    const bool first_of_core = core == nullptr || seen_cores.insert(core).second;
    node.cpus.insert(first_of_core ? node.cpus.begin() + node.cores++ : node.cpus.end(), id);
  }
  for (auto& [id, node] : nodes) machine.nodes.push_back({id, node.cores, std::move(node.cpus)});
}

#else

void read_nodes(const std::set<int>& /*usable*/, Machine& /*machine*/) {}

#endif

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

// From the launcher's LOCAL_RANK and LOCAL_WORLD_SIZE. A rank that it has bound to CPUs of its own counts as alone.
LocalRank discover_local_rank(const Machine& machine) {
  const LocalRank rank{number_in("LOCAL_RANK"), number_in("LOCAL_WORLD_SIZE")};
  if (rank.index < 0 || rank.index >= rank.count) return {};
  return machine.is_real && has_fewer_cpus_than_parent(machine) ? LocalRank{} : rank;
}

}  // namespace

Machine discover_machine() {
  const std::set<int> usable = usable_cpus();
  Machine machine;
  machine.cpu_quota = cpu_quota();
  read_nodes(usable, machine);
  machine.has_hwloc = !machine.nodes.empty();
  if (!machine.has_hwloc) {
    warn_once("hwloc", "hwloc is missing or cannot read this machine, so it counts as one NUMA node without SMT");
    machine.nodes.push_back({0, static_cast<int>(usable.size()), {usable.begin(), usable.end()}});
  }
  machine.local_rank = discover_local_rank(machine);
  return machine;
}

void bind_memory([[maybe_unused]] const Pages& pages, [[maybe_unused]] std::span<const int> nodes) {
#ifdef KT_HAVE_HWLOC
  if (pages.bytes() == 0 || topology() == nullptr || hwloc_get_nbobjs_by_type(topology(), HWLOC_OBJ_NUMANODE) < 2) {
    return;
  }
  const std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_t)> set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  for (const int node : nodes) hwloc_bitmap_set(set.get(), node);
  const auto policy = nodes.size() > 1 ? HWLOC_MEMBIND_INTERLEAVE : HWLOC_MEMBIND_BIND;
  if (hwloc_set_area_membind(topology(), pages.data(), pages.bytes(), set.get(), policy, HWLOC_MEMBIND_BYNODESET) !=
      0) {
    warn_binding_refused("memory to NUMA nodes", errno);
  }
#endif
}

void warn_binding_refused(const char* what, int error) {
  warn_once("binding", concat("the system refused to bind ", what, " (", std::generic_category().message(error),
                              "). Results are unaffected, but may come slower; in Docker, add --cap-add SYS_NICE"));
}

}  // namespace kt
