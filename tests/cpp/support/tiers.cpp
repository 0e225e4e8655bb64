#include "kernels/tiers.h"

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
  std::vector<const Kernels*> tiers = available_tiers();
#ifdef __x86_64__
  if (emulated_amx() != nullptr) tiers.push_back(emulated_amx());
  if (cpu_has_avx2() && !cpu_has_avx512()) tiers.push_back(&kWideKernels);
  if (cpu_has_avx2() && !cpu_has_avx512_bf16()) tiers.push_back(&kWideBf16Kernels);
#endif
  return tiers;
}

}  // namespace kt::test
