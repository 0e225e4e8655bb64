#include "kernels/tiers.h"

#include <atomic>
#include <cstdlib>

#include "base/error.h"
#include "kernels/tables.h"
#include "runtime/cpu.h"

namespace kt {
namespace {

std::atomic<const Kernels*> forced = nullptr;

}  // namespace

std::vector<const Kernels*> available_tiers() {
  std::vector<const Kernels*> tiers;
#ifdef __x86_64__
  if (cpu_has_avx512_bf16()) tiers.push_back(&kAvx512Bf16Kernels);
  if (cpu_has_avx512()) tiers.push_back(&kAvx512Kernels);
  if (cpu_has_avx2()) tiers.push_back(&kAvx2Kernels);
#endif
  tiers.push_back(&kPortableKernels);
  return tiers;
}

const Kernels& tier_named(std::string_view name) {
  std::string names;
  for (const Kernels* tier : available_tiers()) {
    if (name == tier->name) return *tier;
    names += concat(names.empty() ? "" : ", ", tier->name);
  }
  refuse("KT_ISA: this machine has no tier \"", name, "\"; it can run ", names);
}

const Kernels& active_tier() {
  if (const Kernels* tier = forced) return *tier;
  const char* name = std::getenv("KT_ISA");  // NOLINT(concurrency-mt-unsafe): the library never sets a variable
  return name != nullptr && *name != '\0' ? tier_named(name) : *available_tiers().front();
}

void force_tier(std::string_view name) { forced = name.empty() ? nullptr : &tier_named(name); }

}  // namespace kt
