#include "kernels/tiers.h"

#include "runtime/cpu.h"
#include "wide/tables.h"

namespace kt::test {

std::vector<const Kernels*> tiers_under_test() {
  std::vector<const Kernels*> tiers = available_tiers();
#ifdef __x86_64__
  if (!cpu_has_avx2()) return tiers;
#endif
  tiers.push_back(&kWideKernels);
  tiers.push_back(&kWideBf16Kernels);
  return tiers;
}

}  // namespace kt::test
