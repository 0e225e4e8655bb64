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

#ifdef __x86_64__
Kernels with_int16(Kernels kernels, const Int16Kernels& int16) {
  kernels.int16 = &int16;
  return kernels;
}
#endif

// Those whose instructions the CPU has. With `integers`, each has 16-bit integer products where they are the faster:
// not on Zen with BF16 products, which are as fast, nor at 512 bits without VNNI, where the add takes a multiplier's
// port.
std::vector<const Kernels*> offered_tiers([[maybe_unused]] bool integers) {
  std::vector<const Kernels*> tiers;
#ifdef __x86_64__
  static const Kernels amx = with_amx(kAvx512Bf16Kernels);
  static const Kernels avx512_bf16 = with_int16(kAvx512Bf16Kernels, kAvx512VnniInt16Kernels);
  static const Kernels avx512 = with_int16(kAvx512Kernels, kAvx512VnniInt16Kernels);
  static const Kernels avx2 = with_int16(kAvx2Kernels, cpu_has_avx_vnni() ? kAvxVnniInt16Kernels : kAvx2Int16Kernels);
  const bool vnni = integers && cpu_has_avx512_vnni();
  if (cpu_has_amx()) tiers.push_back(&amx);
  if (cpu_has_avx512_bf16()) tiers.push_back(vnni && cpu_is_intel() ? &avx512_bf16 : &kAvx512Bf16Kernels);
  if (cpu_has_avx512()) tiers.push_back(vnni ? &avx512 : &kAvx512Kernels);
  if (cpu_has_avx2()) tiers.push_back(integers ? &avx2 : &kAvx2Kernels);
#endif
  tiers.push_back(&kPortableKernels);
  return tiers;
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the library never sets a variable
  return value != nullptr ? value : "";
}

std::vector<const Kernels*> offered_tiers() {
  const std::string_view products = variable("KT_PRODUCTS");
  require(products.empty() || products == "auto" || products == "float", "KT_PRODUCTS must be auto or float, not \"",
          products, "\"");
  return offered_tiers(products != "float");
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
  return tier_named(variable("KT_ISA"));
}

const char* products_of(const Kernels& tier) {
  if (tier.int16 != nullptr) return "int16";
  return tier.operand == DType::kBf16 ? "bf16" : "fp32";
}

void force_tier(std::string_view name) { forced = name.empty() ? nullptr : &tier_named(name); }

}  // namespace kt
