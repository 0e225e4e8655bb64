#include "kernels/tiers.h"

#include <list>

#include "kernels/int8.h"
#include "kernels/tables.h"
#include "runtime/cpu.h"
#include "wide/tables.h"

#ifdef __x86_64__
#include "amx/emulator.h"
#endif

namespace kt::test {

#ifdef __x86_64__

const Kernels* emulated_amx() {
  if (!amx_is_emulated() || !cpu_has_avx2()) return nullptr;
  static const Kernels emulated = [] {
    install_amx_emulator();
    Kernels kernels = with_amx(cpu_has_avx512_bf16() ? kAvx512Bf16Kernels : kWideBf16Kernels);
    kernels.name = "amx_emulated";
    kernels.unlock = nullptr;
    return kernels;
  }();
  return &emulated;
}

#endif

std::vector<const Kernels*> tiers_under_test() {
  static const std::vector<const Kernels*> all = [] {
    static std::list<Kernels> variants;
    std::vector<const Kernels*> tiers;
    [[maybe_unused]] const auto add = [&](bool runs, const char* name, const Kernels& base,
                                          const Int16Kernels* int16 = nullptr) {
      if (!runs) return;
      Kernels& variant = variants.emplace_back(base);
      variant.name = name;
      variant.int16 = int16;
      variant.stops_at_l2 = int16 != nullptr && int16->multiply_transposed != nullptr;  // as on Zen 4
      tiers.push_back(&variant);
    };
#ifdef __x86_64__
    if (cpu_has_amx() && request_amx() == nullptr) tiers.push_back(&tier_named("amx"));
    if (emulated_amx() != nullptr) tiers.push_back(emulated_amx());
    const bool vnni = cpu_has_avx512_vnni();
    add(cpu_has_avx512_bf16(), "avx512_bf16", kAvx512Bf16Kernels);
    add(cpu_has_avx512_bf16() && vnni, "avx512_bf16_int16", kAvx512Bf16Kernels, &kAvx512VnniInt16Kernels);
    // Zen 4's own limits would keep most of these small problems in floating point.
    static Int16Kernels zen4 = kZen4Int16Kernels;
    zen4.least_rows = kAvx512VnniInt16Kernels.least_rows;
    zen4.least_panels = 1;
    add(cpu_has_avx512_bf16() && vnni, "avx512_bf16_zen4", kAvx512Bf16Kernels, &zen4);
    add(cpu_has_avx512(), "avx512", kAvx512Kernels);
    add(vnni, "avx512_int16", kAvx512Kernels, &kAvx512VnniInt16Kernels);
    add(cpu_has_avx2(), "avx2", kAvx2Kernels);
    add(cpu_has_avx2(), "avx2_int16", kAvx2Kernels, &kAvx2Int16Kernels);
    add(cpu_has_avx_vnni(), "avx2_vnni", kAvx2Kernels, &kAvxVnniInt16Kernels);
    add(cpu_has_avx2() && !cpu_has_avx512(), "wide", kWideKernels);
    add(cpu_has_avx2() && !cpu_has_avx512_bf16(), "wide_bf16", kWideBf16Kernels);
    add(cpu_has_avx2() && !vnni, "wide_int16", kWideBf16Kernels, &kWideInt16Kernels);
    add(cpu_has_avx2() && !(vnni && cpu_has_avx512_bf16()), "wide_zen4", kWideBf16Kernels, &kWideZen4Kernels);
#endif
    tiers.push_back(&kPortableKernels);
    return tiers;
  }();
  return all;
}

std::vector<const Kernels*> int8_tiers_under_test() {
  static std::list<Kernels> variants;
  const auto add = [](const char* name, const Kernels& base, const Int8Kernels& int8) {
    Kernels& variant = variants.emplace_back(base);
    variant.name = name;
    variant.int8 = &int8;
  };
  if (variants.empty()) {
#ifdef __x86_64__
    if (cpu_has_avx2()) {
      install_amx_emulator();
      const Int8Kernels& widest = cpu_has_avx512() ? kAvx512VnniInt8Kernels : kWideInt8Kernels;
      static const Int8Kernels tiles = with_amx_int8(widest);
      if (cpu_has_amx_int8() && request_amx() == nullptr) add("amx", tier_named("amx"), tiles);
      if (emulated_amx() != nullptr) add("amx_emulated", *emulated_amx(), tiles);
      if (cpu_has_avx512()) add(cpu_has_avx512_vnni() ? "avx512_vnni" : "avx512_vnni_emulated", kAvx512Kernels, widest);
      if (!cpu_has_avx512()) add("wide_vnni", kWideKernels, widest);
      add(cpu_has_avx_vnni() ? "avx2_vnni" : "avx2_vnni_emulated", kAvx2Kernels, kAvxVnniInt8Kernels);
      add("avx2", kAvx2Kernels, kAvx2Int8Kernels);
    }
#endif
    add("portable", kPortableKernels, kPortableInt8Kernels);
  }
  std::vector<const Kernels*> tiers;
  tiers.reserve(variants.size());
  for (const Kernels& variant : variants) tiers.push_back(&variant);
  return tiers;
}

}  // namespace kt::test
