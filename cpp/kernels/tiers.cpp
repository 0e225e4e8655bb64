#include "kernels/tiers.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <map>

#include "base/error.h"
#include "base/process.h"
#include "kernels/portable/tier.h"

#ifdef __x86_64__
#include "kernels/amx/tier.h"
#endif

namespace kt {
namespace {

std::atomic<const Kernels*> forced = nullptr;

// Those whose instructions the CPU has, the fastest first, each with every kind of product that it has there.
std::vector<Kernels> tiers_of(const Cpu& cpu) {
  std::vector<Kernels> tiers;
#ifdef __x86_64__
  if (cpu.amx) tiers.push_back(amx_tier(cpu));
  if (cpu.avx512_bf16) tiers.push_back(avx512_bf16_tier(cpu));
  if (cpu.avx512) tiers.push_back(avx512_tier(cpu));
  if (cpu.avx2) tiers.push_back(avx2_tier(cpu));
#endif
  tiers.push_back(portable_tier(cpu));
  return tiers;
}

// The narrowest that a table may have.
enum Products : std::uint8_t { kFloat, kInt16, kInt8 };

std::vector<const Kernels*> offered_tiers(Products products) {
  static const auto tables = [] {
    std::array<std::vector<Kernels>, kInt8 + 1> all;
    all[kInt8] = all[kInt16] = tiers_of(this_cpu());
    for (Kernels& tier : all[kInt16]) tier.int8 = nullptr;
    all[kFloat] = all[kInt16];
    for (Kernels& tier : all[kFloat]) tier.int16 = nullptr;
    return all;
  }();
  std::vector<const Kernels*> tiers;
  for (const Kernels& table : tables[products]) tiers.push_back(&table);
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
  return offered_tiers(products == "int8" ? kInt8 : (products == "float" ? kFloat : kInt16));
}

const char* refusal_of(const Kernels& tier) { return tier.unlock != nullptr ? tier.unlock() : nullptr; }

std::string find_fault(const Kernels& tier) {
  if (const char* refusal = refusal_of(tier)) return refusal;
  const char* kernel = first_faulty_kernel(tier);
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
  if (int8) tier = &choose_tier(offered_tiers(kInt8), tier != nullptr ? tier->name : variable("KT_ISA"));
  if (tier == nullptr) tier = &tier_named(variable("KT_ISA"));
  if (tier->int8 != nullptr && !tier->int8->pays) {
    warn_once("int8 does not pay", concat("8-bit products lose precision and gain little or no speed here: the ",
                                          tier->name, " tier on this CPU has neither VNNI nor AMX"));
  }
  return *tier;
}

bool int8_pays() {
  return std::ranges::any_of(offered_tiers(kInt8), [name = std::string_view(active_tier().name)](const Kernels* tier) {
    return name == tier->name && tier->int8->pays;
  });
}

const char* products_of(const Kernels& tier) {
  if (tier.int8 != nullptr) return "int8";
  if (tier.int16 != nullptr) return "int16";
  return tier.operand == DType::kBf16 ? "bf16" : "fp32";
}

void force_tier(std::string_view name) { forced = name.empty() ? nullptr : &tier_named(name); }

}  // namespace kt
