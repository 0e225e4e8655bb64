#include "kernels/tiers.h"

#include <algorithm>

#include "kernels/portable/tier.h"
#include "wide/tables.h"

#ifdef __x86_64__
#include "amx/emulator.h"
#include "kernels/amx/tier.h"
#endif

namespace kt::test {
namespace {

Kernels variant(const char* name, Kernels kernels, const Int16Kernels* int16, const Int8Kernels* int8 = nullptr) {
  kernels.name = name;
  kernels.int16 = int16;
  kernels.int8 = int8;
  return kernels;
}

std::vector<const Kernels*> addresses_of(const std::vector<Kernels>& tables) {
  std::vector<const Kernels*> tiers(tables.size());
  std::ranges::transform(tables, tiers.begin(), [](const Kernels& table) { return &table; });
  return tiers;
}

#ifdef __x86_64__

Kernels tuned_like(const Kernels& model, Kernels kernels) {
  kernels.tuning = model.tuning;
  return kernels;
}

Kernels amx_on_emulator(const Cpu& cpu) {
  install_amx_emulator();
  Kernels kernels = tuned_like(amx_tier(cpu), with_amx(cpu.avx512_bf16 ? kAvx512Bf16Kernels : kWideBf16Kernels));
  kernels.unlock = nullptr;
  return variant("amx_emulated", kernels, nullptr);
}

#endif

// A tier takes other methods or steps on another vendor's CPU, so some are made for one.
std::vector<Kernels> tiers_for(const Cpu& cpu) {
  std::vector<Kernels> tiers;
#ifdef __x86_64__
  const auto add = [&](bool runs, const char* name, const Kernels& base, const Int16Kernels* int16 = nullptr) {
    if (runs) tiers.push_back(variant(name, base, int16));
  };
  Cpu intel = cpu;
  Cpu zen = cpu;
  intel.intel = zen.zen4 = true;
  intel.zen4 = zen.intel = false;
  const bool vnni = cpu.avx512_vnni;
  add(cpu.amx && request_amx() == nullptr, "amx", amx_tier(cpu));
  if (amx_is_emulated() && cpu.avx2) tiers.push_back(amx_on_emulator(cpu));
  add(cpu.avx512_bf16, "avx512_bf16", avx512_bf16_tier(intel));
  add(cpu.avx512_bf16 && vnni, "avx512_bf16_int16", avx512_bf16_tier(intel), &kAvx512VnniInt16Kernels);
  // Zen 4's own limits would keep most of these small problems in floating point.
  static Int16Kernels zen4 = kZen4Int16Kernels;
  zen4.least_rows = kAvx512VnniInt16Kernels.least_rows;
  zen4.least_panels = 1;
  add(cpu.avx512_bf16 && vnni, "avx512_bf16_zen4", avx512_bf16_tier(zen), &zen4);
  add(cpu.avx512, "avx512", avx512_tier(cpu));
  add(vnni, "avx512_int16", avx512_tier(cpu), &kAvx512VnniInt16Kernels);
  add(cpu.avx2, "avx2", avx2_tier(intel));
  add(cpu.avx2, "avx2_int16", avx2_tier(zen), &kAvx2Int16Kernels);
  add(cpu.avx_vnni, "avx2_vnni", avx2_tier(intel), &kAvxVnniInt16Kernels);
  const Kernels wide_bf16 = tuned_like(avx512_bf16_tier(intel), kWideBf16Kernels);
  add(cpu.avx2 && !cpu.avx512, "wide", tuned_like(avx512_tier(cpu), kWideKernels));
  add(cpu.avx2 && !cpu.avx512_bf16, "wide_bf16", wide_bf16);
  add(cpu.avx2 && !vnni, "wide_int16", wide_bf16, &kWideInt16Kernels);
  add(cpu.avx2 && !(vnni && cpu.avx512_bf16), "wide_zen4", tuned_like(avx512_bf16_tier(zen), kWideBf16Kernels),
      &kWideZen4Kernels);
#endif
  tiers.push_back(variant("portable", portable_tier(cpu), nullptr));
  return tiers;
}

std::vector<Kernels> int8_tiers_for(const Cpu& cpu) {
  std::vector<Kernels> tiers;
  const auto add = [&](const char* name, const Kernels& base, const Int8Kernels& int8) {
    tiers.push_back(variant(name, base, nullptr, &int8));
  };
#ifdef __x86_64__
  if (cpu.avx2) {
    install_amx_emulator();
    const Int8Kernels& widest = cpu.avx512 ? kAvx512VnniInt8Kernels : kWideInt8Kernels;
    static const Int8Kernels tiles = with_amx_int8(widest);
    if (cpu.amx_int8 && request_amx() == nullptr) add("amx", amx_tier(cpu), tiles);
    if (amx_is_emulated()) add("amx_emulated", amx_on_emulator(cpu), tiles);
    if (cpu.avx512) add(cpu.avx512_vnni ? "avx512_vnni" : "avx512_vnni_emulated", avx512_tier(cpu), widest);
    if (!cpu.avx512) add("wide_vnni", tuned_like(avx512_tier(cpu), kWideKernels), widest);
    add(cpu.avx_vnni ? "avx2_vnni" : "avx2_vnni_emulated", avx2_tier(cpu), kAvxVnniInt8Kernels);
    add("avx2", avx2_tier(cpu), kAvx2Int8Kernels);
  }
#endif
  add("portable", portable_tier(cpu), kPortableInt8Kernels);
  return tiers;
}

}  // namespace

#ifdef __x86_64__
const Kernels* emulated_amx() {
  if (!amx_is_emulated() || !this_cpu().avx2) return nullptr;
  static const Kernels emulated = amx_on_emulator(this_cpu());
  return &emulated;
}
#endif

std::vector<const Kernels*> tiers_under_test() {
  static const std::vector<Kernels> all = tiers_for(this_cpu());
  return addresses_of(all);
}

Kernels with_caches(const Kernels& tier, Cache l1, Cache l2) {
  Cpu cpu = this_cpu();
  cpu.l1 = l1;
  cpu.l2 = l2;
  const std::vector<Kernels> all = tiers_for(cpu);
  return *std::ranges::find(all, std::string_view(tier.name), &Kernels::name);
}

std::vector<const Kernels*> int8_tiers_under_test() {
  static const std::vector<Kernels> all = int8_tiers_for(this_cpu());
  return addresses_of(all);
}

}  // namespace kt::test
