// Tiers, topology, memory and the profile.
#include "base/buffer.h"
#include "base/process.h"
#include "bindings.h"
#include "kernels/tiers.h"
#include "moe/ceilings.h"
#include "runtime/host_team.h"

namespace kt::python {
namespace {

using py::literals::operator""_a;

std::string isa() { return active_tier().name; }

std::string products() { return products_of(active_tier()); }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Kernels* tier : available_tiers()) names.emplace_back(tier->name);
  return names;
}

py::dict describe_machine(int threads, int pools, std::vector<int> numa_nodes) {
  const Machine machine = without_gil(discover_machine);
  const PoolPlan plan = plan_pools(machine, {threads, pools, std::move(numa_nodes)});
  const py::dict nodes;
  for (const Node& node : machine.nodes) {
    nodes[py::int_(node.id)] = std::vector(node.cpus.begin(), node.cpus.begin() + node.cores);
  }
  py::list planned;
  for (const Pool& pool : plan.pools) planned.append(py::dict("nodes"_a = pool.nodes, "threads"_a = pool.threads));
  py::list affinities;
  for (const Affinity& thread : plan.threads) affinities.append(thread.cpus);
  return py::dict("hwloc"_a = machine.has_hwloc, "nodes"_a = nodes, "cpu_quota"_a = machine.cpu_quota,
                  "pools"_a = planned, "affinities"_a = affinities, "pins"_a = plan.pin);
}

py::dict ceilings(int threads, int pools) {
  const Ceilings rates =
      without_gil([&] { return measure_ceilings(*Runtime::get({threads, pools, {}}), active_tier()); });
  return py::dict("flops"_a = rates.flops, "bytes"_a = rates.bytes);
}

py::tuple finish_profile() {
  const Profile profile = stop_profile();
  const py::dict stages;
  for (const auto& [name, stage] : profile.stages) {
    stages[py::str(name)] = py::make_tuple(stage.calls, stage.seconds, stage.work.flops, stage.work.weight_bytes);
  }
  return py::make_tuple(stages, profile.scratch_bytes);
}

}  // namespace

void bind_machine(py::module_& module) {
  HostTeam::allow();
  module.def("isa", isa, WithoutGil(), "The instruction-set tier that new layers use.");
  module.def("products", products, WithoutGil(), "What new layers multiply in: int8, int16, bf16 or fp32.");
  module.def("int8_products_pay", int8_pays, WithoutGil());
  module.def("available_isas", available_isas, WithoutGil());
  module.def("force_isa", force_tier, WithoutGil());
  module.def("describe_machine", describe_machine, "threads"_a = 0, "pools"_a = 0, "numa_nodes"_a = std::vector<int>());
  module.def("measure_ceilings", ceilings, "threads"_a = 0, "pools"_a = 0);
  module.def("available_memory", available_memory);
  module.def("recycled_memory", [] {
    const auto [live, peak, cached] = recycled_memory();
    return py::dict("live"_a = live, "peak"_a = peak, "cached"_a = cached);
  });
  module.def("release_recycled_memory", release_recycled_memory);
  module.def("start_profile", start_profile);
  module.def("stop_profile", finish_profile);
}

}  // namespace kt::python
