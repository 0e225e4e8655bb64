#include "kernels/tiers.h"

#include <atomic>
#include <cstdlib>
#include <map>

#include "base/error.h"
#include "base/process.h"
#include "kernels/check.h"
#include "kernels/tables.h"
#include "runtime/cpu.h"

namespace kt {
namespace {

std::atomic<const Kernels*> forced = nullptr;

// Those whose instructions the CPU has.
std::vector<const Kernels*> offered_tiers() {
  std::vector<const Kernels*> tiers;
#ifdef __x86_64__
  if (cpu_has_amx()) {
    static const Kernels amx = with_amx(kAvx512Bf16Kernels);
    tiers.push_back(&amx);
  }
  if (cpu_has_avx512_bf16()) tiers.push_back(&kAvx512Bf16Kernels);
  if (cpu_has_avx512()) tiers.push_back(&kAvx512Kernels);
  if (cpu_has_avx2()) tiers.push_back(&kAvx2Kernels);
#endif
  tiers.push_back(&kPortableKernels);
  return tiers;
}

const char* refusal_of(const Kernels& tier) { return tier.unlock != nullptr ? tier.unlock() : nullptr; }

std::string find_fault(const Kernels& tier) {
  if (const char* refusal = refusal_of(tier)) return refusal;
  const char* kernel = &tier == &kPortableKernels ? nullptr : first_faulty_kernel(tier);
  if (kernel == nullptr) return {};
  return concat("its kernel \"", kernel,
                "\" disagrees with the portable tier's; please report this, with the CPU's model");
}

// Empty if the tier works.
std::string fault_of(const Kernels& tier) {
  auto lock = lock_globals();
  static std::map<const Kernels*, std::string> faults;
  if (const auto known = faults.find(&tier); known != faults.end()) return known->second;
  lock.unlock();
  std::string fault = find_fault(tier);
  lock.lock();
  return faults.emplace(&tier, std::move(fault)).first->second;
}

}  // namespace

std::vector<const Kernels*> available_tiers() {
  std::vector<const Kernels*> tiers = offered_tiers();
  std::erase_if(tiers, [](const Kernels* tier) { return refusal_of(*tier) != nullptr; });
  return tiers;
}

const Kernels& choose_tier(std::span<const Kernels* const> offered, std::string_view name) {
  std::string names;
  for (const Kernels* tier : offered) {
    names += concat(names.empty() ? "" : ", ", tier->name);
    if (!name.empty() && name != tier->name) continue;
    const std::string fault = fault_of(*tier);
    if (fault.empty()) return *tier;
    require(name.empty(), "KT_ISA: the ", name, " tier cannot be used: ", fault);
    warn_once(concat("tier ", tier->name), concat("using a slower tier than ", tier->name, ": ", fault));
  }
  refuse("KT_ISA: this machine has no tier \"", name, "\"; it can run ", names);
}

const Kernels& tier_named(std::string_view name) { return choose_tier(offered_tiers(), name); }

const Kernels& active_tier() {
  if (const Kernels* tier = forced) return *tier;
  const char* name = std::getenv("KT_ISA");  // NOLINT(concurrency-mt-unsafe): the library never sets a variable
  return tier_named(name != nullptr ? name : "");
}

void force_tier(std::string_view name) { forced = name.empty() ? nullptr : &tier_named(name); }

}  // namespace kt
