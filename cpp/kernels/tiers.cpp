#include "kernels/tiers.h"

#include <atomic>
#include <cstdlib>
#include <map>

#include "base/error.h"
#include "base/process.h"
#include "kernels/check.h"
#include "kernels/int8.h"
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

const Kernels* avx512_bf16_tier(bool vnni) {
  static const Kernels intel = with_int16(kAvx512Bf16Kernels, kAvx512VnniInt16Kernels);
  static const Kernels zen4_floats = [] {
    Kernels kernels = kAvx512Bf16Kernels;
    kernels.stops_at_l2 = true;
    return kernels;
  }();
  static const Kernels zen4 = with_int16(zen4_floats, kZen4Int16Kernels);
  if (cpu_is_zen4()) return vnni ? &zen4 : &zen4_floats;
  return vnni && cpu_is_intel() ? &intel : &kAvx512Bf16Kernels;
}
#endif

// Those whose instructions the CPU has. With `integers`, each has 16-bit integer products where they have been timed
// as the faster: not on Zen 5, nor at 512 bits without VNNI, where the add takes a multiplier's port.
std::vector<const Kernels*> offered_tiers([[maybe_unused]] bool integers) {
  std::vector<const Kernels*> tiers;
#ifdef __x86_64__
  static const Kernels amx = with_amx(kAvx512Bf16Kernels);
  static const Kernels avx512 = with_int16(kAvx512Kernels, kAvx512VnniInt16Kernels);
  static const Kernels avx2 = with_int16(kAvx2Kernels, cpu_has_avx_vnni() ? kAvxVnniInt16Kernels : kAvx2Int16Kernels);
  const bool vnni = integers && cpu_has_avx512_vnni();
  if (cpu_has_amx()) tiers.push_back(&amx);
  if (cpu_has_avx512_bf16()) tiers.push_back(avx512_bf16_tier(vnni));
  if (cpu_has_avx512()) tiers.push_back(vnni ? &avx512 : &kAvx512Kernels);
  if (cpu_has_avx2()) tiers.push_back(integers ? &avx2 : &kAvx2Kernels);
#endif
  tiers.push_back(&kPortableKernels);
  return tiers;
}

// Without VNNI, 512 bits take the kernels of AVX2.
const Int8Kernels& int8_kernels_of([[maybe_unused]] std::string_view tier) {
#ifdef __x86_64__
  static const Int8Kernels amx = with_amx_int8(kAvx512VnniInt8Kernels);
  if (tier == "amx" && cpu_has_amx_int8()) return amx;
  if (tier != "portable" && tier != "avx2" && cpu_has_avx512_vnni()) return kAvx512VnniInt8Kernels;
  if (tier != "portable") return cpu_has_avx_vnni() ? kAvxVnniInt8Kernels : kAvx2Int8Kernels;
#endif
  return kPortableInt8Kernels;
}

std::vector<const Kernels*> offered_int8_tiers() {
  static const std::vector<Kernels> tables = [] {
    std::vector<Kernels> all;
    for (const Kernels* tier : offered_tiers(true)) all.emplace_back(*tier).int8 = &int8_kernels_of(tier->name);
    return all;
  }();
  std::vector<const Kernels*> tiers;
  tiers.reserve(tables.size());
  for (const Kernels& table : tables) tiers.push_back(&table);
  return tiers;
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the library never sets a variable
  return value != nullptr ? value : "";
}

std::vector<const Kernels*> offered_tiers() {
  const std::string_view products = variable("KT_PRODUCTS");
  require(products.empty() || products == "auto" || products == "float" || products == "int8",
          "KT_PRODUCTS must be auto, float or int8, not \"", products, "\"");
  return products == "int8" ? offered_int8_tiers() : offered_tiers(products != "float");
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

const Kernels& active_tier(bool int8) {
  const Kernels* tier = forced;
  if (int8) tier = &choose_tier(offered_int8_tiers(), tier != nullptr ? tier->name : variable("KT_ISA"));
  if (tier == nullptr) tier = &tier_named(variable("KT_ISA"));
  if (tier->int8 != nullptr && !tier->int8->pays) {
    warn_once("int8 does not pay", concat("8-bit products lose precision and gain little or no speed here: the ",
                                          tier->name, " tier on this CPU has neither VNNI nor AMX"));
  }
  return *tier;
}

bool int8_pays() { return int8_kernels_of(active_tier().name).pays; }

const char* products_of(const Kernels& tier) {
  if (tier.int8 != nullptr) return "int8";
  if (tier.int16 != nullptr) return "int16";
  return tier.operand == DType::kBf16 ? "bf16" : "fp32";
}

void force_tier(std::string_view name) { forced = name.empty() ? nullptr : &tier_named(name); }

}  // namespace kt
